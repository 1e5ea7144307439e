// Choosing each token's experts: `Routing` of experts.py. One thread takes a whole row.
#pragma once

#include "linear.h"

struct Routing {
  const float *correction_bias, *expert_scales;  // either may be null
  Index top_k, num_groups, top_groups, is_sigmoid, renormalize;
  double scale;
};

// The places of the `count` largest values, largest first. A tie goes to the earlier one, and a NaN displaces nothing.
inline void find_best(const float* values, Index length, Index count, int32_t* best) {
  for (Index next = 0; next < length; ++next) {
    if (next >= count && !(values[next] > values[best[count - 1]])) continue;
    Index place = std::min(next, count - 1);
    for (; place > 0 && values[next] > values[best[place - 1]]; --place) best[place] = best[place - 1];
    best[place] = next;
  }
}

// `scores` has room for whole vectors.
inline void score_experts(const float* logits, Index count, bool is_sigmoid, float* scores) {
  auto logits_at = [=](Index at) { return load_up_to(logits + at, count - at, -INFINITY); };
  if (is_sigmoid) {
    for (Index at = 0; at < count; at += kLanes) store(scores + at, 1 / sigmoid_denominator(logits_at(at)));
    return;
  }
  Floats largest = splat(-INFINITY), totals{};
  for (Index at = 0; at < count; at += kLanes) largest = maximum(logits_at(at), largest);
  const float peak = max_of(largest);
  for (Index at = 0; at < count; at += kLanes) {
    Floats powers = exp2((logits_at(at) - peak) * kLog2E);
    store(scores + at, powers);
    totals += powers;
  }
  const float total = sum_of(totals);
  for (Index at = 0; at < count; at += kLanes) store(scores + at, load(scores + at) / total);
}

inline void drop_losing_groups(const Routing& routing, Index num_experts, float* merits) {
  static thread_local Scratch<float> floats;
  static thread_local Scratch<int32_t> ints;
  const Index groups = routing.num_groups, size = num_experts / groups;
  float* worths = floats.reserve(groups);
  for (Index group = 0; group < groups; ++group) {
    int32_t best[2];
    find_best(merits + group * size, size, 2, best);
    worths[group] = merits[group * size + best[0]] + merits[group * size + best[1]];
  }
  int32_t* ranking = ints.reserve(groups);
  find_best(worths, groups, groups, ranking);
  for (Index place = routing.top_groups; place < groups; ++place)
    std::fill_n(merits + ranking[place] * size, size, -INFINITY);
}

// The logits are overwritten.
inline void route_row(const Routing& routing, float* logits, Index num_experts, int32_t* chosen, float* weights) {
  static thread_local Scratch<float> scratch;
  float *scores = scratch.reserve(round_up(num_experts, kLanes)), *merits = logits;
  // A damaged expert's NaN loses every comparison, so it has to reach the result this way.
  const bool has_nan = std::any_of(logits, logits + num_experts, [](float logit) { return logit != logit; });
  score_experts(logits, num_experts, routing.is_sigmoid, scores);
  const bool has_groups = routing.top_groups < routing.num_groups;
  if (routing.correction_bias || has_groups)
    for (Index expert = 0; expert < num_experts; ++expert)
      merits[expert] = scores[expert] + (routing.correction_bias ? routing.correction_bias[expert] : 0);
  if (has_groups) drop_losing_groups(routing, num_experts, merits);
  find_best(merits, num_experts, routing.top_k, chosen);

  float total = 1e-20f;
  for (Index choice = 0; choice < routing.top_k; ++choice) total += scores[chosen[choice]];
  for (Index choice = 0; choice < routing.top_k; ++choice) {
    const Index expert = chosen[choice];
    const float weight = scores[expert] / (routing.renormalize ? total : 1);
    weights[choice] = weight * (routing.expert_scales ? routing.expert_scales[expert] : 1) * float(routing.scale);
  }
  if (has_nan) weights[0] = NAN;
}

inline void route(Pool* pool, const Matrix<Bfloat16>* router, const Routing* routing, const float* x, Index rows,
                  int32_t* chosen, float* weights) {
  static thread_local Scratch<float> scratch;
  const Index num_experts = router->outputs, top_k = routing->top_k;
  float* logits = scratch.reserve(rows * num_experts);
  linear(pool, router, &kNoActivation, x, rows, logits);
  pool->run_rows(rows, num_experts, [&](Index row) {
    route_row(*routing, logits + row * num_experts, num_experts, chosen + row * top_k, weights + row * top_k);
  });
}
