// The 8-bit floats of `--kv-cache-dtype fp8`: a sign, four bits of exponent and three of mantissa, up to 448.
#pragma once

#include "simd.h"

// To nearest, ties to even. Anything larger than 448, or NaN, becomes 448 with its sign.
INLINE Bytes to_e4m3(Floats values) {
  const Floats size = magnitude(values) < 448 ? magnitude(values) : splat(448);
  const Words bits = (Words)size, normal = ((bits + 0x7ffff + (bits >> 20 & 1)) >> 20) - (120 << 3);
  const Words subnormal = (Words)(size + 0x1p14f) & 15;  // floats of that size are 2^-9 apart, as the subnormals are
  return __builtin_convertvector((size < 0x1p-6f ? subnormal : normal) | ((Words)values >> 24 & 0x80), Bytes);
}

// Exactly, to `num_words` pairs of bfloat16. The code of NaN gives 480, so every result is finite.
INLINE void widen_e4m3(const void* codes, Index num_words, uint32_t* words) {
  typedef int8_t Codes __attribute__((vector_size(2 * kLanes)));
  typedef int16_t Halves __attribute__((vector_size(4 * kLanes)));
  for (Index at = 0; at < num_words; at += kLanes) {
    const Halves wide = __builtin_convertvector(load<Codes>(static_cast<const char*>(codes) + 2 * at), Halves);
    const Halves size = (wide & 0x7f) << 4;
    // A subnormal is normal in bfloat16. Its bits lie on one of three steeper lines, and the lowest line is the right one.
    Halves bits = size + 0x3c00, line = bits;
    UNROLLED for (int shift = 0; shift < 3; ++shift) {
      line += (size << shift) - 0x80;
      bits = line < bits ? line : bits;
    }
    store(words + at, (size == 0 ? size : bits) | (wide & INT16_MIN));
  }
}
