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
  // A `cap` of 0 leaves the scores as they are. The cached values stand for themselves times `value_scale`.
  template <class Locate>
  AttentionTile(const Cache& cache, Index kv_head, const int32_t* block_table, float scale, float cap,
                float value_scale, bool cold, Index num_rows, Locate locate)
      : cache_(cache), kv_head_(kv_head), scale_(scale), cap_(cap), value_scale_(value_scale), cold_(cold),
        num_rows_(num_rows) {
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
    score_blocks(cache_.memory, num_rows_, queries, padded_dim, first, std::min(end, num_blocks_), cold_ ? 4 : 0, keys,
                 scores_);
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
    const float total = exponentiate_row(scores, end, peak, numerators) + exp2(splat(sink - peak))[0];
    denominators_[row] = total / value_scale_;
  }

  // Write one panel, two strips wide, of every row's output.
  void mix_values(Index panel) const {
    alignas(64) float sums[2 * kStripSums];
    cache_.memory.is_fp8 ? sum_fp8_values(panel, sums) : sum_values(panel, sums);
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
  static constexpr Index kPanelWords = 2 * kStripChunk, kWidenedBlocks = 16;

  void sum_values(Index panel, float* sums) const {
    const uint32_t* values = cache_.memory.address(cache_.values(0, kv_head_) + panel * kPanelWords);
    Strips strips{{values, values + kStripChunk}, num_blocks_, cache_.block_words(), blocks_};
    multiply_tile<Bfloat16>(num_rows_, numerators_, strips, {{values, values + kStripChunk}, cold_ ? 64 : 0}, sums);
  }

  // In runs of blocks that stay in the core's nearest cache once widened. They end at fixed places in the sequence, so
  // that a row's sums do not depend on where its tile begins.
  void sum_fp8_values(Index panel, float* sums) const {
    alignas(64) uint32_t values[kWidenedBlocks * kPanelWords];
    alignas(64) float run[2 * kStripSums];
    auto source = [&](Index index) { return cache_.values(blocks_[index], kv_head_) + panel * kPanelWords; };
    std::fill_n(sums, 2 * kStripSums, 0.f);
    for (Index first = 0, end; first < num_blocks_; first = end) {
      end = std::min(round_up(first_block_ + first + 1, kWidenedBlocks) - first_block_, num_blocks_);
      for (Index index = first; index < end; ++index) {
        const uint32_t* later = cache_.memory.address(source(std::min(index + kChunksAhead, num_blocks_ - 1)));
        for (int at = 0; cold_ && at < kPanelWords / 2; at += kStrip) __builtin_prefetch(later + at, 0, 2);
        cache_.memory.read(source(index), kPanelWords, values + (index - first) * kPanelWords);
      }
      Strips strips{{values, values + kStripChunk}, end - first, kPanelWords};
      multiply_tile<Bfloat16>(num_rows_, numerators_ + first * kStripSums, strips, {{values, values}, 0}, run);
      for (Index row = 0; row < num_rows_; ++row)
        UNROLLED for (int at = 0; at < 2 * kStrip; at += kLanes)
          store(sums + sum_offset(row, at), load(sums + sum_offset(row, at)) + load(run + sum_offset(row, at)));
    }
  }

  const Cache& cache_;
  Index kv_head_;
  float scale_, cap_, value_scale_;
  bool cold_;
  Index num_rows_, first_block_, num_blocks_;
  const int32_t* blocks_;
  float* scores_ = nullptr;
  Input* numerators_ = nullptr;
  AttentionRow rows_[kTileRows];
  float denominators_[kTileRows];
};
