// Rotary positions, as `AttentionSpec.rotary` of backend.py describes them.
#pragma once

#include "simd.h"

// Turn the first `rotary_dim` elements by one row of the table. `out` may be `head`.
inline void rotate(const float* head, const float* angles, Index rotary_dim, float* out) {
  for (Index half = rotary_dim / 2, at = 0, left = half; left > 0; at += kLanes, left -= kLanes) {
    Floats cos = load_up_to(angles + at, left), sin = load_up_to(angles + half + at, left);
    Floats first = load_up_to(head + at, left), second = load_up_to(head + half + at, left);
    store_up_to(out + at, left, first * cos - second * sin);
    store_up_to(out + half + at, left, second * cos + first * sin);
  }
}
