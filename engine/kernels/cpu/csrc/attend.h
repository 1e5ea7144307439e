// One tile of attention, as two tile products: queries by keys, then the softmax's numerators by values.
//
// Prefill and decode are one path. A tile's rows are (token, query head) pairs of one sequence and KV head. Each row
// sums over the cache from its oldest token to its newest, and the tokens hidden from it add exact zeros, so its bits
// do not depend on the rows beside it.
#pragma once

#include "activation.h"
#include "cache.h"
#include "elementwise.h"

struct AttentionRow {
  const float* query;
  float* out;
  Index oldest, end;  // the tokens of its sequence that it sees
  const float *gates, *sink;  // each may be null
};

// One row's scores lie a block at a time, `kStripSums` apart, up to `end`.
INLINE float peak_of(const float* scores, Index end, float least) {
  Floats largest = splat(least);
  for (Index at = 0; at < end; at += kStripSums)
    UNROLLED for (int lane = 0; lane < kStrip; lane += kLanes) largest = maximum(load(scores + at + lane), largest);
  return max_of(largest);
}

// Writes the softmax's numerators, laid out like the scores, and returns their sum.
INLINE float exponentiate_row(const float* scores, Index end, float peak, Bfloat16::Input* numerators) {
  Floats totals{};
  for (Index at = 0; at < end; at += kStripSums)
    UNROLLED for (int lane = 0; lane < kStrip; lane += kLanes) {
      Floats powers = exp2(load(scores + at + lane) - peak);
      Bfloat16::encode(numerators + at + lane, powers);
      totals += powers;
    }
  return sum_of(totals);
}

// Its three stages run in order. The parts of a stage are independent, and may run on different threads.
class AttentionTile {
  using Input = Bfloat16::Input;

 public:
  // `locate(row)` gives each row, oldest token first. A cold tile is the first to read its blocks in this step.
  // A `cap` of 0 leaves the scores as they are.
  template <class Locate>
  AttentionTile(const Cache& cache, Index kv_head, const int32_t* block_table, float scale, float cap, bool cold,
                Index num_rows, Locate locate)
      : cache_(cache), kv_head_(kv_head), scale_(scale), cap_(cap), fetch_step_(cold ? 64 : 0), num_rows_(num_rows) {
    Index end = 0;
    for (Index row = 0; row < num_rows; ++row) end = std::max(end, (rows_[row] = locate(row)).end);
    first_block_ = rows_[0].oldest / kBlockTokens;
    num_blocks_ = ceil_div(end, kBlockTokens) - first_block_;
    blocks_ = block_table + first_block_;
  }

  Index num_rows() const { return num_rows_; }
  Index num_blocks() const { return num_blocks_; }

  // Scores, then numerators: each [block][row][token], with room for the block that completes the last pair.
  Index workspace_floats() const { return 2 * (num_blocks_ + 1) * kStripSums; }

  void use_workspace(float* workspace) {
    scores_ = workspace;
    numerators_ = reinterpret_cast<Input*>(workspace + workspace_floats() / 2);
  }

  // Scores come out in powers of two. `first` is even.
  void score(Index first, Index end) const {
    static thread_local Scratch<Input> scratch;
    const Index padded_dim = cache_.padded_dim(), head_dim = cache_.head_dim;
    Input* queries = scratch.reserve(kTileRows * padded_dim);
    for (Index row = 0; row < num_rows_; ++row)
      for (Index at = 0; at < padded_dim; at += kLanes)
        Bfloat16::encode(queries + input_offset<Bfloat16>(at) + row * kChunkInputs<Bfloat16>,
                         load_up_to(rows_[row].query + at, head_dim - at) * (scale_ * kLog2E));

    auto keys = [&](Index index) { return cache_.keys(blocks_[std::min(index, num_blocks_ - 1)], kv_head_); };
    for (Index index = first; index < std::min(end, num_blocks_); index += 2) {
      Strips strips{{keys(index), keys(index + 1)}, padded_dim / kChunkInputs<Bfloat16>, kStripChunk};
      Lookahead ahead{{keys(index + 4), keys(index + 5)}, fetch_step_};
      multiply_tile<Bfloat16>(num_rows_, queries, strips, ahead, scores_ + index * kStripSums);
    }
  }

  void exponentiate(Index row) {
    float* scores = scores_ + row * kStrip;
    Input* numerators = numerators_ + row * kStrip;
    const Index end = num_blocks_ * kStripSums;
    if (cap_)
      for (Index at = 0; at < end; at += kStripSums)
        UNROLLED for (int lane = 0; lane < kStrip; lane += kLanes)
          store(scores + at + lane, capped(load(scores + at + lane), cap_ * kLog2E));
    auto hide = [scores](size_t token, size_t end) {
      for (; token < end; ++token) scores[token / kStrip * kStripSums + token % kStrip] = -INFINITY;
    };
    hide(0, rows_[row].oldest - first_block_ * kBlockTokens);
    hide(rows_[row].end - first_block_ * kBlockTokens, num_blocks_ * kBlockTokens);

    const float sink = rows_[row].sink ? *rows_[row].sink * kLog2E : -INFINITY;
    const float peak = peak_of(scores, end, sink);
    denominators_[row] = exponentiate_row(scores, end, peak, numerators) + exp2(splat(sink - peak))[0];
  }

  // Write one panel, two strips wide, of every row's output.
  void mix_values(Index panel) const {
    const uint32_t* values = cache_.values(0, kv_head_) + panel * 2 * kStripChunk;
    Strips strips{{values, values + kStripChunk}, num_blocks_, cache_.block_words(), blocks_};
    alignas(64) float sums[2 * kStripSums];
    multiply_tile<Bfloat16>(num_rows_, numerators_, strips, {{values, values + kStripChunk}, fetch_step_}, sums);
    const Index first = panel * 2 * kStrip, left = cache_.head_dim - first;
    for (Index row = 0; row < num_rows_; ++row)
      for (int at = 0; at < 2 * kStrip; at += kLanes) {
        Floats mixed = load(sums + sum_offset(row, at)) / denominators_[row];
        if (const float* gates = rows_[row].gates)
          mixed /= sigmoid_denominator(load_up_to(gates + first + at, left - at));
        store_up_to(rows_[row].out + first + at, left - at, mixed);
      }
  }

 private:
  const Cache& cache_;
  Index kv_head_;
  float scale_, cap_;
  Index fetch_step_, num_rows_, first_block_, num_blocks_;
  const int32_t* blocks_;
  float* scores_ = nullptr;
  Input* numerators_ = nullptr;
  AttentionRow rows_[kTileRows];
  float denominators_[kTileRows];
};
