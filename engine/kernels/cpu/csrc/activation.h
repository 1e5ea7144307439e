// What follows the first product of an MLP: `Activation` of activation.py.
#pragma once

#include "simd.h"

// 1 + e^-x, which is 1 over the sigmoid of x.
INLINE Floats sigmoid_denominator(Floats x) { return 1 + exp2(maximum(x, splat(-87)) * -kLog2E); }

INLINE Floats silu(Floats x) { return x / sigmoid_denominator(x); }

// x times the normal distribution's integral up to x. The tail beyond |x| is formula 26.2.17 of Abramowitz and Stegun's
// Handbook of Mathematical Functions, which is within 7.5e-8.
INLINE Floats gelu(Floats x) {
  const Floats t = 1 / multiply_add(magnitude(x), splat(0.2316419f), splat(1));
  Floats series = splat(1.330274429f);
  UNROLLED for (float term : {-1.821255978f, 1.781477937f, -0.356563782f, 0.319381530f})
    series = multiply_add(series, t, splat(term));
  const Floats tail = series * t * (0.39894228f * exp2(x * x * (-kLog2E / 2)));
  return x * (x > 0 ? 1 - tail : tail);
}

struct Activation {
  // SiLU and the tanh form of GELU are both x * sigmoid(x * (linear + cubic * x * x)).
  enum Kind : int32_t { kNone, kSigmoidWeighted, kReluSquared, kGelu } kind;
  float linear, cubic, limit, up_offset;

  INLINE Floats operator()(Floats x) const {
    if (kind == kSigmoidWeighted) return x / sigmoid_denominator(x * (linear + cubic * x * x));
    if (kind == kGelu) return gelu(x);
    return kind == kReluSquared ? maximum(Floats{}, x) * x : x;
  }

  // A NaN passes through the limits.
  INLINE Floats gated(Floats gate, Floats up) const {
    const Floats most = splat(limit);
    return (*this)(gate > most ? most : gate) * (maximum(-most, up > most ? most : up) + up_offset);
  }
};

constexpr Activation kNoActivation{};
