// Runs of floats as 8-bit integers with one scale: the same recipe for a weight's rows and for tokens.
//
// A few channels of a model's activations are far larger than the rest, and would leave the rest no precision. So
// where we quantize the weights ourselves, each group of channels is first turned by a Hadamard matrix, which spreads a
// spike over the group. Both sides of a product are turned alike and the turn is orthogonal, so the product is unchanged.
#pragma once

#include "simd.h"

constexpr int kGroup = 64;

template <int Distance = 1>
INLINE Floats mix_lanes(Floats values) {
  if constexpr (Distance == kLanes) {
    return values;
  } else {
    Floats signs = (lane_numbers() & Distance) != 0 ? splat(-1) : splat(1);
    return mix_lanes<Distance * 2>(multiply_add(values, signs, swap_lanes<Distance>(values)));
  }
}

// Turn `length` floats, filled with zeros to whole groups; `to` may be `from`. A second turn undoes it.
inline void turn_groups(const float* from, Index length, float* to) {
  constexpr int kVectors = kGroup / kLanes;
  static_assert(kGroup == 8 * 8);
  for (Index at = 0; at < length; at += kGroup) {
    Floats group[kVectors];
    UNROLLED for (int v = 0; v < kVectors; ++v)
      group[v] = mix_lanes(load_up_to(from + at + v * kLanes, length - at - v * kLanes) * 0.125f);
    UNROLLED for (int distance = 1; distance < kVectors; distance *= 2)
      UNROLLED for (int v = 0; v < kVectors; ++v)
        if (v & distance) {
          Floats low = group[v ^ distance], high = group[v];
          group[v ^ distance] = low + high, group[v] = low - high;
        }
    UNROLLED for (int v = 0; v < kVectors; ++v) store(to + at + v * kLanes, group[v]);
  }
}

struct Quantized {
  float scale = 1;  // what an integer's 1 stands for
  float total = 0;  // of the integers
};

// Hand the integers of the row's values from `start` to `end`, which are whole vectors, to `emit(position, vector)`.
template <class Emit>
INLINE Quantized quantize_run(const float* row, Index start, Index end, Emit emit) {
  Floats peaks{}, totals{};
  for (Index at = start; at < end; at += kLanes) peaks = maximum(magnitude(load(row + at)), peaks);
  const float largest = std::max(max_of(peaks), 1e-30f);
  const Floats factor = splat(127 / largest);
  for (Index at = start; at < end; at += kLanes) {
    Floats rounded = multiply_add(load(row + at), factor, splat(kRounder));
    totals += rounded - kRounder;
    emit(at, (Ints)((Words)rounded - (Words)splat(kRounder)));
  }
  float total = sum_of(totals);
  return {std::isnan(total) ? total : largest / 127, total};  // a NaN must not turn into a plausible number
}
