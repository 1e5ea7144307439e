// A mixture of experts: sort the tokens' choices by expert, run each on its rows, and add up each token's results.
//
// An expert's rows go through the same tiles as a dense product, and a token's results are added in the order of their
// experts' numbers. So a token's bits do not depend on what the other tokens chose.
#pragma once

#include <numeric>

#include "linear.h"

struct Choices {
  const int32_t* experts;  // [tokens][top_k]
  const float* weights;
  Index tokens, top_k;
  Index first_expert;  // the number of the stack's first member; choices outside the stack belong to other ranks
};

inline void add_scaled(const float* from, float factor, Index length, float* to) {
  for (Index at = 0, left = length; left > 0; at += kLanes, left -= kLanes)
    store_up_to(to + at, left, multiply_add(load_up_to(from + at, left), splat(factor), load_up_to(to + at, left)));
}

template <class Format>
class Mixture {
 public:
  Mixture(const Matrix<Format>& up, const Matrix<Format>& down, const Activation& activation, const Choices& choices)
      : up_(up), down_(down), activation_(activation), starts_(up.stack + 1) {
    const Index count = choices.tokens * choices.top_k;
    auto member_of = [&](Index choice) { return choices.experts[choice] - choices.first_expert; };
    auto is_held = [&](Index choice) { return 0 <= member_of(choice) && member_of(choice) < up.stack; };
    for (Index choice = 0; choice < count; ++choice)
      if (is_held(choice)) ++starts_[member_of(choice) + 1];
    std::partial_sum(starts_.begin(), starts_.end(), starts_.begin());
    tokens_.resize(starts_.back()), weights_.resize(starts_.back());
    std::vector<Index> next = starts_;
    for (Index choice = 0; choice < count; ++choice)
      if (is_held(choice)) {
        const Index row = next[member_of(choice)]++;
        tokens_[row] = choice / choices.top_k, weights_[row] = choices.weights[choice];
      }
  }

  // Experts run in waves, whose rows stay in the cores' own caches from one stage to the next.
  void add_to(Pool& pool, const float* x, float* out) const {
    const Index wave_rows = pool.size() * kWaveBytes / (up_.inputs * sizeof(float));
    for (Index first = 0, end; first < up_.stack; first = end) {
      for (end = first + 1; end < up_.stack && starts_[end + 1] - starts_[first] <= wave_rows;) ++end;
      if (starts_[first] < starts_[end]) run_wave(pool, first, end, x, out);
    }
  }

 private:
  static constexpr Index kWaveBytes = 512 << 10;  // for each thread
  static constexpr Index kSumColumns = 256;

  void run_wave(Pool& pool, Index first, Index end, const float* x, float* out) const {
    static thread_local Scratch<float> inner_scratch, results_scratch;
    const Index first_row = starts_[first], rows = starts_[end] - first_row, width = up_.outputs, hidden = up_.inputs;
    float *inner = inner_scratch.reserve(rows * width), *results = results_scratch.reserve(rows * hidden);
    std::vector<Product<Format>> ups, downs;
    for (Index member = first; member < end; ++member)
      if (const Index count = starts_[member + 1] - starts_[member], row = starts_[member] - first_row; count) {
        const Rows tokens{x, count, hidden, &tokens_[starts_[member]]}, activated{inner + row * width, count, width};
        ups.emplace_back(up_.member(member), activation_, tokens, inner + row * width, width);
        downs.emplace_back(down_.member(member), kNoActivation, activated, results + row * hidden, hidden);
      }
    run_products(pool, ups.data(), ups.size());
    run_products(pool, downs.data(), downs.size());

    // Threads share out the columns, because two rows may belong to one token.
    pool.run_rows(ceil_div(hidden, kSumColumns), rows * kSumColumns, [&](Index part) {
      const Index start = part * kSumColumns, length = std::min(kSumColumns, hidden - start);
      for (Index row = 0; row < rows; ++row)
        add_scaled(results + row * hidden + start, weights_[first_row + row], length,
                   out + tokens_[first_row + row] * hidden + start);
    });
  }

  const Matrix<Format>&up_, &down_;
  const Activation& activation_;
  std::vector<Index> starts_;  // of each member's rows
  std::vector<int32_t> tokens_;
  std::vector<float> weights_;
};

// `shared` and `shared_gate` may be null.
template <class Format>
void moe(Pool* pool, const Matrix<Format>* up, const Matrix<Format>* down, const Activation* activation,
         const Choices* choices, const float* x, const float* shared, const float* shared_gate, float* out) {
  const Index hidden = up->inputs;
  pool->run_rows(choices->tokens, hidden, [&](Index token) { std::fill_n(out + token * hidden, hidden, 0.f); });
  Mixture<Format>(*up, *down, *activation, *choices).add_to(*pool, x, out);
  if (!shared) return;
  pool->run_rows(choices->tokens, hidden, [&](Index token) {
    const float weight = shared_gate ? 1 / sigmoid_denominator(splat(shared_gate[token]))[0] : 1;
    add_scaled(shared + token * hidden, weight, hidden, out + token * hidden);
  });
}
