// Operations on each element of [rows][length] activations by itself.
#pragma once

#include "pool.h"

// Replace each vector of `x` with `change(vector, its offset, elements left in its row)`.
template <class Change>
void change_in_place(Pool* pool, Index rows, Index length, float* x, Change change) {
  pool->run_rows(rows, length, [&](Index row) {
    for (Index at = row * length, left = length; left > 0; at += kLanes, left -= kLanes)
      store_up_to(x + at, left, change(load_up_to(x + at, left), at, left));
  });
}

inline void add(Pool* pool, const float* other, float scale, Index rows, Index length, float* x) {
  change_in_place(pool, rows, length, x,
                  [=](Floats values, Index at, Index left) { return (values + load_up_to(other + at, left)) * scale; });
}

// The rows of `other` are `width` long: as long as those of `x`, or 1.
inline void multiply(Pool* pool, const float* other, Index width, Index rows, Index length, float* x) {
  change_in_place(pool, rows, length, x, [=](Floats values, Index at, Index left) {
    return values * (width == 1 ? splat(other[at / length]) : load_up_to(other + at, left));
  });
}

// cap * tanh(x / cap). The exponent is never positive, so it cannot overflow; a NaN stays one.
INLINE Floats capped(Floats x, float cap) {
  Floats decay = exp2(magnitude(x) * (-2 * kLog2E / cap)), size = cap * (1 - decay) / (1 + decay);
  return x > 0 ? size : x < 0 ? -size : x;
}

inline void soft_cap(Pool* pool, float cap, Index rows, Index length, float* x) {
  change_in_place(pool, rows, length, x, [=](Floats values, Index, Index) { return capped(values, cap); });
}

inline void copy_columns(Pool* pool, const float* x, Index rows, Index length, Index start, Index width, float* out) {
  pool->run_rows(rows, width, [&](Index row) { std::copy_n(x + row * length + start, width, out + row * width); });
}
