// What follows the first product of an MLP: `Activation` of activation.py.
#pragma once

#include "simd.h"

// 1 + e^-x, which is 1 over the sigmoid of x.
INLINE Floats sigmoid_denominator(Floats x) { return 1 + exp2(maximum(x, splat(-87)) * -kLog2E); }

INLINE Floats silu(Floats x) { return x / sigmoid_denominator(x); }

struct Activation {
  // SiLU and the tanh form of GELU are both x * sigmoid(x * (linear + cubic * x * x)).
  enum Kind : int32_t { kNone, kSigmoidWeighted, kReluSquared } kind;
  float linear, cubic, limit, up_offset;

  INLINE Floats operator()(Floats x) const {
    if (kind == kSigmoidWeighted) return x / sigmoid_denominator(x * (linear + cubic * x * x));
    return kind == kReluSquared ? maximum(Floats{}, x) * x : x;
  }

  // A NaN passes through the limits.
  INLINE Floats gated(Floats gate, Floats up) const {
    const Floats most = splat(limit);
    return (*this)(gate > most ? most : gate) * (maximum(-most, up > most ? most : up) + up_offset);
  }
};

constexpr Activation kNoActivation{};
