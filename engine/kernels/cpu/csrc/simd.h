// Vectors as wide as this build's instruction set allows. Only this file and formats.h compute with intrinsics.
//
// Everything is compiled with -ffp-contract=off, so an expression rounds the same way wherever it is inlined.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <utility>
#include <vector>

#if defined(__x86_64__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

#define INLINE inline __attribute__((always_inline))
#define UNROLLED _Pragma("GCC unroll 16")  // an array of vectors stays in registers only if its loops are unrolled

#if defined(__AVX512F__)
constexpr int kLanes = 16, kRegisters = 32;
#elif defined(__AVX2__)
constexpr int kLanes = 8, kRegisters = 16;
#elif defined(__aarch64__)
constexpr int kLanes = 4, kRegisters = 32;
#else
constexpr int kLanes = 4, kRegisters = 16;
#endif

using Index = int64_t;
typedef float Floats __attribute__((vector_size(4 * kLanes)));
typedef int32_t Ints __attribute__((vector_size(4 * kLanes)));
typedef uint32_t Words __attribute__((vector_size(4 * kLanes)));
typedef uint16_t Shorts __attribute__((vector_size(2 * kLanes)));
typedef int8_t Bytes __attribute__((vector_size(kLanes)));

constexpr float kLog2E = 1.44269504f;

constexpr Index ceil_div(Index count, Index unit) { return (count + unit - 1) / unit; }
constexpr Index round_up(Index count, Index unit) { return ceil_div(count, unit) * unit; }

template <class Value = Floats>
INLINE Value load(const void* from) {
  Value value;
  std::memcpy(&value, from, sizeof value);
  return value;
}

template <class Value>
INLINE void store(void* to, Value value) {
  std::memcpy(to, &value, sizeof value);
}

INLINE Floats splat(float value) { return value - Floats{}; }

// For the end of a row, where `count` may be less than a vector, or negative.
INLINE Floats load_up_to(const float* from, Index count, float fill = 0) {
  if (__builtin_expect(count >= kLanes, 1)) return load(from);
  Floats values = splat(fill);
  for (int lane = 0; lane < count; ++lane) values[lane] = from[lane];
  return values;
}

INLINE void store_up_to(float* to, Index count, Floats values) {
  if (__builtin_expect(count >= kLanes, 1)) return store(to, values);
  for (int lane = 0; lane < count; ++lane) to[lane] = values[lane];
}

INLINE Ints lane_numbers() {
  static constexpr int32_t numbers[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  return load<Ints>(numbers);
}

INLINE Floats multiply_add(Floats a, Floats b, Floats c) {
#if defined(__AVX512F__)
  return _mm512_fmadd_ps(a, b, c);
#elif defined(__AVX2__)
  return _mm256_fmadd_ps(a, b, c);
#elif defined(__aarch64__)
  return vfmaq_f32(c, a, b);
#else
  return a * b + c;
#endif
}

// A NaN in `a` gives `b`.
INLINE Floats maximum(Floats a, Floats b) {
#if defined(__AVX512F__)
  return _mm512_maskz_max_ps(0xffff, a, b);
#elif defined(__AVX2__)
  return _mm256_max_ps(a, b);
#else
  return a > b ? a : b;
#endif
}

INLINE Floats magnitude(Floats values) { return (Floats)((Words)values & 0x7fffffff); }

template <int Distance, int... Lane>
INLINE Floats swap_lanes(Floats values, std::integer_sequence<int, Lane...>) {
  return Floats{values[Lane ^ Distance]...};
}

template <int Distance>
INLINE Floats swap_lanes(Floats values) {
  return swap_lanes<Distance>(values, std::make_integer_sequence<int, kLanes>());
}

template <int Distance = kLanes / 2>
INLINE float sum_of(Floats values) {
  if constexpr (Distance == 0) return values[0];
  else return sum_of<Distance / 2>(values + swap_lanes<Distance>(values));
}

template <int Distance = kLanes / 2>
INLINE float max_of(Floats values) {
  if constexpr (Distance == 0) return values[0];
  else return max_of<Distance / 2>(maximum(values, swap_lanes<Distance>(values)));
}

// Adding this to a small float rounds it to an integer, which is left in the low bits.
constexpr float kRounder = 0x1.8p23f;

// 2 to the power x, for x up to 127, to 3 parts in 10^7. It is exactly 1 at 0, and exactly 0 from -127 down or at NaN.
INLINE Floats exp2(Floats x) {
  x = maximum(x, splat(-127));
  Floats whole = x + kRounder, fraction = x - (whole - kRounder), power = splat(1.3264727e-3f);
  UNROLLED for (float term : {9.6715129e-3f, 5.5507337e-2f, 2.4022242e-1f, 6.9314698e-1f, 1.f})
    power = multiply_add(power, fraction, splat(term));
  return power * (Floats)(((Words)whole + 127) << 23);
}

// To nearest, ties to even. A NaN stays one.
INLINE Shorts to_bfloat16(Floats values) {
#if defined(__AVX512BF16__)
  return (Shorts)_mm512_cvtneps_pbh(values);
#else
  Words bits = (Words)values, rounded = bits + 0x7fff + (bits >> 16 & 1);
  return __builtin_convertvector((values == values ? rounded : bits | 0x400000) >> 16, Shorts);
#endif
}

INLINE Floats widen_bytes(const uint8_t* from) {
#if defined(__AVX512F__)
  const Ints values = (Ints)_mm512_maskz_cvtepu8_epi32(0xffff, load<__m128i>(from));
#elif defined(__AVX2__)
  const Ints values = (Ints)_mm256_cvtepu8_epi32(_mm_cvtsi64_si128(load<int64_t>(from)));
#else
  const Ints values{from[0], from[1], from[2], from[3]};
#endif
  return __builtin_convertvector(values, Floats);
}

// Of finite numbers.
INLINE Floats widen_float16(Shorts halves) {
#if defined(__AVX512F__)
  return _mm512_maskz_cvtph_ps(0xffff, (__m256i)halves);
#elif defined(__AVX2__)
  return _mm256_cvtph_ps((__m128i)halves);
#else
  Words bits = __builtin_convertvector(halves, Words);
  return (Floats)((bits & 0x8000) << 16 | (bits & 0x7fff) << 13) * 0x1p112f;
#endif
}

// Working memory that only grows, aligned to a cache line. Its contents are not kept from one use to the next.
template <class Item>
class Scratch {
 public:
  Item* reserve(Index count) {
    size_t needed = ceil_div(count * sizeof(Item), sizeof(Line));
    if (lines_.size() < needed) lines_ = std::vector<Line>(needed + needed / 4);
    return reinterpret_cast<Item*>(lines_.data());
  }

 private:
  struct alignas(64) Line {
    char bytes[64];
  };
  std::vector<Line> lines_;
};
