// The gated norm of recurrent.py. One thread takes a whole group of a row.
#pragma once

#include "activation.h"
#include "norm.h"

struct GatedNormSpec {
  const float* weights;  // may be null
  Index num_groups, group_size, gate_column, gates_first;
  double eps;
};

inline void gated_norm(Pool* pool, const GatedNormSpec* spec, const float* x, const float* projected, Index stride,
                       Index rows, float* out) {
  const Index size = spec->group_size, groups = spec->num_groups;
  pool->run_rows(rows * groups, size, [&](Index task) {
    const Index first = task % groups * size;
    const float *features = x + task * size, *gates = projected + task / groups * stride + spec->gate_column + first;
    float* gated = out + task * size;
    for (Index at = 0, left = size; left > 0; at += kLanes, left -= kLanes)
      store_up_to(gated + at, left, load_up_to(features + at, left) * silu(load_up_to(gates + at, left)));
    if (!spec->weights) return;
    const float mean_square = sum_of_squares(spec->gates_first ? gated : features, size) / size;
    scale_row(gated, 1 / std::sqrt(mean_square + float(spec->eps)), spec->weights + first, size, gated);
  });
}
