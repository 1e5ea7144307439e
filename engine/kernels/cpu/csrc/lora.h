// LoRA: `LoraKernels` of lora.py.
//
// A task takes a few tokens that share an adapter through both matrices of one part, so a product needs one job of the
// pool. Each sum has one accumulator, from the first input to the last: its bits do not depend on the other tokens.
//
// A matrix is bfloat16, in strips of 16 outputs: [strip][pair of inputs][output][input of the two].
#pragma once

#include <array>
#include <stdexcept>

#include "activation.h"
#include "formats.h"
#include "pool.h"

namespace lora {

using Input = Bfloat16::Input;
constexpr int kStrip = 16, kVectors = kStrip / kLanes;
constexpr int kTileTokens = std::clamp(kRegisters * 3 / 4 / kVectors - 1, 1, 12);
constexpr Index kFetchDistance = 512;  // in words

struct Stack {
  const uint32_t *a, *b;  // [slot][part], each with room for the largest rank; a smaller one lies at its start
  const int32_t *ranks, *bounds;
  Index inputs, num_parts, num_slots, max_rank;

  Index padded_inputs() const { return round_up(inputs, kStrip); }
  Index padded_outputs(Index end_part) const {
    Index total = 0;
    for (Index part = 0; part < end_part; ++part) total += round_up(bounds[part + 1] - bounds[part], kStrip);
    return total;
  }
  const uint32_t* a_of(Index slot, Index part) const {
    return a + (slot * num_parts + part) * max_rank * padded_inputs() / 2;
  }
  const uint32_t* b_of(Index slot, Index part) const {
    return b + (slot * padded_outputs(num_parts) + padded_outputs(part)) * max_rank / 2;
  }
};

struct Task {
  const int32_t* tokens;
  Index num_tokens, slot, part;
};

// Calls `emit(token, output, sums)` for the strip's outputs. Each token has `count` inputs, a multiple of the strip.
template <int Tokens, class Emit>
INLINE void multiply_strip(const Input* inputs, Index count, const uint32_t* words, Emit emit) {
  Floats sums[Tokens][kVectors];
  UNROLLED for (int token = 0; token < Tokens; ++token)
    UNROLLED for (int v = 0; v < kVectors; ++v) sums[token][v] = Floats{};
  for (Index start = 0; start < count; start += kStrip, inputs += Tokens * kStrip) {
    _Pragma("GCC unroll 2") for (int word = 0; word < kStrip / 2; ++word, words += kStrip) {
      __builtin_prefetch(words + kFetchDistance, 0, 2);
      UNROLLED for (int phase = 0; phase < Bfloat16::kPhases; ++phase)
        UNROLLED for (int token = 0; token < Tokens; ++token) {
          const Words input = load<uint32_t>(inputs + token * kStrip + 2 * word + phase) + Words{};
          UNROLLED for (int v = 0; v < kVectors; ++v)
            sums[token][v] =
                Bfloat16::accumulate(sums[token][v], Bfloat16::unpack(load<Words>(words + v * kLanes), phase), input);
        }
    }
  }
  UNROLLED for (int token = 0; token < Tokens; ++token)
    UNROLLED for (int v = 0; v < kVectors; ++v) emit(token, v * kLanes, sums[token][v]);
}

// The tokens' inputs, and their products by A, are kept as [strip of inputs][token][input].
template <int Tokens>
void run_task(const Stack& stack, const Task& task, const float* x, float* product) {
  static thread_local Scratch<Input> scratch;
  const Index inputs = stack.inputs, padded = stack.padded_inputs(), outputs = stack.bounds[stack.num_parts];
  const Index rank = stack.ranks[task.slot * stack.num_parts + task.part];
  const Index first = stack.bounds[task.part], width = stack.bounds[task.part + 1] - first;
  const uint32_t *a = stack.a_of(task.slot, task.part), *b = stack.b_of(task.slot, task.part);
  for (Index at = 0; at < kFetchDistance; at += kStrip) __builtin_prefetch(a + at, 0, 2);

  Input *encoded = scratch.reserve(Tokens * (padded + rank)), *shrunk = encoded + Tokens * padded;
  float* rows[Tokens];
  for (int token = 0; token < Tokens; ++token) {
    const float* row = x + task.tokens[token] * inputs;
    rows[token] = product + task.tokens[token] * outputs + first;
    for (Index at = 0; at < padded; at += kLanes)
      Bfloat16::encode(encoded + (at / kStrip * Tokens + token) * kStrip + at % kStrip,
                       load_up_to(row + at, inputs - at));
  }
  for (Index at = 0; at < kFetchDistance; at += kStrip) __builtin_prefetch(b + at, 0, 2);
  for (Index start = 0; start < rank; start += kStrip)
    multiply_strip<Tokens>(encoded, padded, a + start * padded / 2, [&](int token, int output, Floats sums) {
      Bfloat16::encode(shrunk + start * Tokens + token * kStrip + output, sums);
    });
  for (Index start = 0; start < width; start += kStrip)
    multiply_strip<Tokens>(shrunk, rank, b + start * rank / 2, [&](int token, int output, Floats sums) {
      float* to = rows[token] + start + output;
      const Index left = width - start - output;
      store_up_to(to, left, load_up_to(to, left) + sums);
    });
}

template <int... Fewer>
constexpr auto tasks_by_size(std::integer_sequence<int, Fewer...>) {
  return std::array{run_task<Fewer + 1>...};
}

inline void add(Pool* pool, const Stack* stack, const int32_t* token_slots, const float* x, Index num_tokens,
                float* product) {
  static thread_local std::vector<int32_t> tokens;  // those with an adapter, by slot
  static thread_local std::vector<Task> tasks;
  tokens.clear(), tasks.clear();
  for (int32_t token = 0; token < num_tokens; ++token) {
    if (token_slots[token] >= stack->num_slots) throw std::out_of_range("a token's adapter is outside the slots");
    if (token_slots[token] >= 0) tokens.push_back(token);
  }
  auto by_slot = [=](int32_t one, int32_t other) { return token_slots[one] < token_slots[other]; };
  if (!std::is_sorted(tokens.begin(), tokens.end(), by_slot)) std::sort(tokens.begin(), tokens.end(), by_slot);

  for (const int32_t *first = tokens.data(), *last = first + tokens.size(); first < last;) {
    const Index slot = token_slots[*first], count = std::upper_bound(first, last, *first, by_slot) - first;
    const Index size = ceil_div(count, ceil_div(count, kTileTokens));
    for (Index start = 0; start < count; start += size)
      for (Index part = 0; part < stack->num_parts; ++part)
        if (stack->ranks[slot * stack->num_parts + part])
          tasks.push_back({first + start, std::min(size, count - start), slot, part});
    first += count;
  }
  static constexpr auto by_size = tasks_by_size(std::make_integer_sequence<int, kTileTokens>());
  const Task* list = tasks.data();  // the pool's threads would each see a `tasks` of their own
  pool->run(tasks.size(), [=](Index index) { by_size[list[index].num_tokens - 1](*stack, list[index], x, product); });
}

// Each row of `product` is `width` long; or if it is gated, a gate of that length and then its partner.
inline void activate(Pool* pool, const Activation* activation, Index is_gated, const float* product, Index rows,
                     Index width, float* out) {
  pool->run_rows(rows, width, [=, activation = *activation](Index row) {
    const float* given = product + row * (1 + is_gated) * width;
    for (Index at = 0, left = width; left > 0; at += kLanes, left -= kLanes) {
      const Floats first = load_up_to(given + at, left);
      store_up_to(out + row * width + at, left,
                  is_gated ? activation.gated(first, load_up_to(given + width + at, left)) : activation(first));
    }
  });
}

}  // namespace lora
