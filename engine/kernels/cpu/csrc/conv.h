// The causal convolution of recurrent.py. A task takes some channels of one sequence through all its tokens, so no other
// task touches the history that it reads and writes. The history lies [age][channel], oldest first.
#pragma once

#include "activation.h"
#include "states.h"

struct ConvSpec {
  const float *weights, *biases;
  Index width, num_channels, is_gated, state_offset;
};

class CausalConv {
 public:
  CausalConv(const ConvSpec& spec, const States& states, const Batch& batch, const float* projected, Index stride,
             float* out)
      : spec_(spec), states_(states), batch_(batch), projected_(projected), stride_(stride), out_(out) {}

  void run(Pool& pool) const {
    states_.check_indices(batch_);
    const Index parts = ceil_div(spec_.num_channels, kChannels);
    pool.run(batch_.num_sequences * parts, [&](Index task) { convolve(task / parts, task % parts * kChannels); });
  }

 private:
  static constexpr Index kChannels = 512;
  static constexpr Index kTokensAhead = 2;  // rows are pages apart, so the hardware does not fetch the next by itself

  void convolve(Index sequence, Index first) const {
    const Index start = batch_.query_starts[sequence], end = batch_.query_starts[sequence + 1];
    if (start == end) return;
    const ConvSpec spec = spec_;  // a copy, which the compiler knows that no store changes
    const Index channels = spec.num_channels, count = std::min(kChannels, channels - first), past = spec.width - 1;
    auto history = [&](Index slot, Index age) { return states_.slot(slot) + spec.state_offset + age * channels + first; };

    static thread_local Scratch<float> inputs;
    static thread_local Scratch<float*> order;
    float *rows = inputs.reserve(spec.width * kChannels), **window = order.reserve(spec.width);
    for (Index age = 0; age <= past; ++age) window[age] = rows + age * kChannels;
    for (Index age = 0; age < past; ++age) std::copy_n(history(batch_.state_sources[sequence], age), count, window[age]);

    for (Index token = start; token < end; ++token) {
      const float *a = projected_ + token * stride_ + first, *weights = spec.weights + first;
      float* out = out_ + token * channels + first;
      for (Index at = 0, left = count; left > 0; at += kLanes, left -= kLanes) {
        __builtin_prefetch(a + kTokensAhead * stride_ + at);
        __builtin_prefetch(out + kTokensAhead * channels + at, 1);
        Floats input = load_up_to(a + at, left), sum = load_up_to(spec.biases + first + at, left);
        if (spec.is_gated) input *= load_up_to(a + channels + at, left);
        store(window[past] + at, input);
        for (Index age = 0; age <= past; ++age)
          sum = multiply_add(load_up_to(window[age] + at, left), load_up_to(weights + age * channels + at, left), sum);
        store_up_to(out + at, left, spec.is_gated ? sum * load_up_to(a + 2 * channels + at, left) : silu(sum));
      }
      std::rotate(window, window + 1, window + spec.width);
      if (const Index target = batch_.state_targets[token])
        for (Index age = 0; age < past; ++age) std::copy_n(window[age], count, history(target, age));
    }
  }

  const ConvSpec& spec_;
  const States& states_;
  const Batch& batch_;
  const float* projected_;
  Index stride_;
  float* out_;
};

inline void causal_conv(Pool* pool, const ConvSpec* spec, const States* states, const Batch* batch,
                        const float* projected, Index stride, float* out) {
  CausalConv(*spec, *states, *batch, projected, stride, out).run(*pool);
}
