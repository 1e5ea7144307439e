// RMS norm and layer norm. One thread takes a whole row.
#pragma once

#include "pool.h"

inline float sum_of_squares(const float* row, Index length) {
  Floats squares{};
  for (Index at = 0; at < length; at += kLanes) {
    Floats values = load_up_to(row + at, length - at);
    squares = multiply_add(values, values, squares);
  }
  return sum_of(squares);
}

// `weight` may be null.
inline void scale_row(const float* row, float factor, const float* weight, Index length, float* out) {
  for (Index at = 0, left = length; left > 0; at += kLanes, left -= kLanes) {
    Floats scaled = load_up_to(row + at, left) * factor;
    store_up_to(out + at, left, weight ? scaled * load_up_to(weight + at, left) : scaled);
  }
}

inline void norm_row(const float* row, const float* weight, Index length, float eps, float* out) {
  scale_row(row, 1 / std::sqrt(sum_of_squares(row, length) / length + eps), weight, length, out);
}

// Add `update`, unless it is null, to `x` in place; then norm `x`.
inline void rms_norm(Pool* pool, float* x, const float* update, const float* weight, Index rows, Index length,
                     float eps, float* out) {
  pool->run_rows(rows, length, [&](Index row) {
    const Index start = row * length;
    if (update)
      for (Index at = start, left = length; left > 0; at += kLanes, left -= kLanes)
        store_up_to(x + at, left, load_up_to(x + at, left) + load_up_to(update + at, left));
    norm_row(x + start, weight, length, eps, out + start);
  });
}

// Add `update`, unless it is null, to `x`; then norm `x`. All is done in place.
inline void layer_norm(Pool* pool, const float* update, const float* weight, const float* bias, float eps, Index rows,
                       Index length, float* x) {
  pool->run_rows(rows, length, [&](Index index) {
    float* row = x + index * length;
    Floats totals{};
    for (Index at = 0, left = length; left > 0; at += kLanes, left -= kLanes) {
      Floats values = load_up_to(row + at, left);
      if (update) store_up_to(row + at, left, values += load_up_to(update + index * length + at, left));
      totals += values;
    }
    const float mean = sum_of(totals) / length;
    Floats squares{};
    for (Index at = 0; at < length; at += kLanes) {
      Floats centred = load_up_to(row + at, length - at, mean) - mean;
      squares = multiply_add(centred, centred, squares);
    }
    const float factor = 1 / std::sqrt(sum_of(squares) / length + eps);
    for (Index at = 0, left = length; left > 0; at += kLanes, left -= kLanes) {
      Floats normed = (load_up_to(row + at, left) - mean) * factor;
      store_up_to(row + at, left, multiply_add(normed, load_up_to(weight + at, left), load_up_to(bias + at, left)));
    }
  });
}

// `SplitNorm` of backend.py.
struct SplitNorm {
  const float* weight;
  Index start, width, counted_start, counted_width, size;
  double eps;
};

inline void sum_squares(Pool* pool, const SplitNorm* norms, Index count, const float* x, Index rows, Index length,
                        float* sums) {
  pool->run_rows(rows, length, [&](Index row) {
    for (Index at = 0; at < count; ++at)
      sums[row * count + at] = sum_of_squares(x + row * length + norms[at].counted_start, norms[at].counted_width);
  });
}

inline void split_rms_norm(Pool* pool, const SplitNorm* norms, Index count, const float* sums, Index rows, Index length,
                           float* x) {
  pool->run_rows(rows, length, [&](Index row) {
    for (Index at = 0; at < count; ++at) {
      const SplitNorm& norm = norms[at];
      float* own = x + row * length + norm.start;
      scale_row(own, 1 / std::sqrt(sums[row * count + at] / norm.size + norm.eps), norm.weight, norm.width, own);
    }
  });
}
