// The gated delta rule and Mamba-2 of recurrent.py, token by token, so that prefill, decode and the checking of drafts
// are one arithmetic.
//
// The value dimensions of a head are independent. A task takes a slice of them, which fits the first-level cache, through
// all of one sequence's tokens. Values lie along a vector's lanes, so each sum over the key has one accumulator and never
// crosses lanes. A slot holds [head][slice][key dimension][value dimension of the slice].
#pragma once

#include "states.h"

struct ScanSpec {
  const float *decay_rates, *step_biases, *skips;  // only Mamba-2 has skips
  Index num_heads, num_key_heads, key_dim, value_dim, step_column;
  double min_step, max_step, l2_norm_eps;
};

template <bool kDeltaRule>
class Scan {
 public:
  Scan(const ScanSpec& spec, const States& states, const Batch& batch, const float* qkv, const float* projected,
       Index stride, float* out)
      : spec_(spec), states_(states), batch_(batch), qkv_(qkv), projected_(projected), out_(out),
        stride_(stride), key_width_(spec.num_key_heads * spec.key_dim), value_width_(spec.num_heads * spec.value_dim),
        qkv_width_(2 * key_width_ + value_width_) {
    static thread_local Scratch<float> pairs;
    static thread_local Scratch<Gates> gates;
    pairs_ = pairs.reserve(batch.num_tokens * 2 * key_width_);
    gates_ = gates.reserve(batch.num_tokens * spec.num_heads);
  }

  void run(Pool& pool) const {
    states_.check_indices(batch_);
    pool.run_rows(batch_.num_tokens, 2 * key_width_, [&](Index token) { prepare(token); });
    // What is left of a head after the wide slices goes in slices of one vector.
    const Index num_wide = spec_.value_dim / kWide, slices = num_wide + ceil_div(spec_.value_dim % kWide, kLanes);
    pool.run(batch_.num_sequences * spec_.num_heads * slices, [&](Index task) {
      const Index slice = task % slices, head = task / slices % spec_.num_heads;
      const Index sequence = task / slices / spec_.num_heads;
      if (slice < num_wide) return scan_slice<kWide / kLanes>(sequence, head, slice * kWide);
      scan_slice<1>(sequence, head, num_wide * kWide + (slice - num_wide) * kLanes);
    });
  }

 private:
  static constexpr Index kWide = std::min(32, 4 * kLanes);
  static constexpr Index kTokensAhead = 2;  // rows are pages apart, so the hardware does not fetch the next by itself

  struct Gates {
    float decay, rate;  // the rate is beta in the delta rule, and the time step in Mamba-2
  };

  // A token's query and then its key. Those of one key head lie end to end, in the order in which a task reads them.
  float* pair(Index key_head, Index token) const {
    return pairs_ + (key_head * batch_.num_tokens + token) * 2 * spec_.key_dim;
  }

  void prepare(Index token) const {
    const Index dim = spec_.key_dim;
    for (Index key_head = 0; key_head < spec_.num_key_heads; ++key_head) {
      const float* query = qkv_ + token * qkv_width_ + key_head * dim;
      copy_head(query, 1 / std::sqrt(float(dim)), pair(key_head, token));
      copy_head(query + key_width_, 1, pair(key_head, token) + dim);
    }
    const float* columns = projected_ + token * stride_ + spec_.step_column;
    for (Index head = 0; head < spec_.num_heads; ++head) {
      const float x = columns[head] + spec_.step_biases[head];
      const float softplus = std::max(x, 0.f) + std::log1p(std::exp(-std::abs(x)));
      const float step = std::clamp<float>(softplus, spec_.min_step, spec_.max_step);
      const float exponent = -step * spec_.decay_rates[head];
      // Real heads do forget this fast, and a subnormal factor would make each multiplication many times slower.
      const float decay = exponent < -80 ? 0 : std::exp(exponent);
      const float rate = kDeltaRule ? 1 / (1 + std::exp(-columns[spec_.num_heads + head])) : step;
      gates_[head * batch_.num_tokens + token] = {decay, rate};
    }
  }

  // The delta rule scales it to `length` on the way.
  void copy_head(const float* from, float length, float* to) const {
    const Index dim = spec_.key_dim;
    const float factor = kDeltaRule ? length / std::sqrt(sum_of_squares(from, dim) + float(spec_.l2_norm_eps)) : 1;
    for (Index at = 0, left = dim; left > 0; at += kLanes, left -= kLanes)
      store_up_to(to + at, left, load_up_to(from + at, left) * factor);
  }

  template <int Vectors>
  void scan_slice(Index sequence, Index head, Index first) const {
    const Index start = batch_.query_starts[sequence], end = batch_.query_starts[sequence + 1], dim = spec_.key_dim;
    if (start == end) return;
    const Index width = Vectors > 1 ? Vectors * kLanes : std::min<Index>(kLanes, spec_.value_dim - first);
    const Index count = width / Vectors, column = head * spec_.value_dim + first;
    const Index key_head = head / (spec_.num_heads / spec_.num_key_heads);
    static thread_local Scratch<float> scratch;
    float* const unsaved = scratch.reserve(dim * width);
    const float* const source = states_.slot(batch_.state_sources[sequence]) + column * dim;
    const float* state = source;

    // S k, of the state before the token. After the first token the pass that updates S sums it, in this same order.
    Floats recalled[Vectors] = {};
    if constexpr (kDeltaRule) {
      const float* key = pair(key_head, start) + dim;
      for (Index k = 0; k < dim; ++k)
        UNROLLED for (int v = 0; v < Vectors; ++v)
          recalled[v] = multiply_add(load_up_to(state + k * width + v * kLanes, count), splat(key[k]), recalled[v]);
    }

    auto advance = [&](Index token, auto is_last) __attribute__((always_inline)) {
      const float *values = qkv_ + token * qkv_width_ + 2 * key_width_ + column, *query = pair(key_head, token);
      const float *key = query + dim, *next_key = key + 2 * dim;
      float* out = out_ + token * value_width_ + column;
      const auto [decay, rate] = gates_[head * batch_.num_tokens + token];
      const Index target = batch_.state_targets[token];
      float* const updated = target ? states_.slot(target) + column * dim : unsaved;

      Floats written[Vectors], read[Vectors];
      UNROLLED for (int v = 0; v < Vectors; ++v) {
        __builtin_prefetch(values + kTokensAhead * qkv_width_ + v * kLanes);
        __builtin_prefetch(out + kTokensAhead * value_width_ + v * kLanes, 1);
        const Floats value = load_up_to(values + v * kLanes, count);
        written[v] = (kDeltaRule ? value - recalled[v] * decay : value) * rate;
        read[v] = kDeltaRule ? Floats{} : value * spec_.skips[head];
        recalled[v] = Floats{};
      }
      _Pragma("GCC unroll 4") for (Index k = 0; k < dim; ++k) {
        const Floats key_k = splat(key[k]), query_k = splat(query[k]);
        const Floats next_key_k = kDeltaRule && !is_last ? splat(next_key[k]) : Floats{};
        UNROLLED for (int v = 0; v < Vectors; ++v) {
          const Index at = k * width + v * kLanes;
          if (is_last && v * kLanes % 16 == 0) __builtin_prefetch(source + dim * width + at, 0, 2);  // the next task's
          const Floats element = multiply_add(load_up_to(state + at, count), splat(decay), written[v] * key_k);
          store_up_to(updated + at, count, element);
          read[v] = multiply_add(element, query_k, read[v]);
          if (kDeltaRule && !is_last) recalled[v] = multiply_add(element, next_key_k, recalled[v]);
        }
      }
      UNROLLED for (int v = 0; v < Vectors; ++v) store_up_to(out + v * kLanes, count, read[v]);
      state = updated;
    };
    for (Index token = start; token < end - 1; ++token) advance(token, std::false_type());
    advance(end - 1, std::true_type());
  }

  const ScanSpec& spec_;
  const States& states_;
  const Batch& batch_;
  const float *qkv_, *projected_;
  float *out_, *pairs_;
  Gates* gates_;  // [head][token]
  Index stride_, key_width_, value_width_, qkv_width_;
};

template <bool kDeltaRule>
void scan(Pool* pool, const ScanSpec* spec, const States* states, const Batch* batch, const float* qkv,
          const float* projected, Index stride, float* out) {
  Scan<kDeltaRule>(*spec, *states, *batch, qkv, projected, stride, out).run(*pool);
}
