// A few tiles of queries against one sequence's latents. Every head reads the same ones, so a row is any (token, head).
//
// The context is cut into segments at fixed positions. A segment gives each row a share, and a row's shares are added
// from the oldest to the newest. So its bits depend neither on the rows beside it nor on which thread took a segment.
#pragma once

#include "attend.h"
#include "latents.h"

constexpr Index kSegmentBlocks = 16, kSegmentTokens = kSegmentBlocks * kBlockTokens;
constexpr Index kGroupTiles = 4;  // enough to repay the transposing of values, few enough to stay in a core's cache
constexpr Index kGroupRows = kGroupTiles * kTileRows;

// What some tokens give one row: the sums of their weights and of their weighted values, with weights over 2^peak.
struct Share {
  float peak, total;

  static Index floats(Index rank) { return kStrip + round_up(rank, 2 * kStrip); }
  // They follow on the next cache line: [panel][even dimensions, odd ones].
  float* values() { return &peak + kStrip; }

  void add(Share& later, Index rank) {
    const float highest = std::max(peak, later.peak);
    const Floats fade = exp2(splat(peak - highest)), weight = exp2(splat(later.peak - highest));
    peak = highest, total = total * fade[0] + later.total * weight[0];
    for (Index at = 0, end = round_up(rank, 2 * kStrip); at < end; at += kLanes)
      store(values() + at, load(values() + at) * fade + load(later.values() + at) * weight);
  }

  void write_mean(Index rank, float scale, float* out) {
    const float* from = values();
    const float factor = scale / total;
    for (size_t at = 0; at < size_t(rank); ++at)
      out[at] = from[at - at % (2 * kStrip) + at % 2 * kStrip + at % (2 * kStrip) / 2] * factor;
  }
};

// Consecutive rows of one sequence. Its rows count through its new tokens and their heads.
struct RowGroup {
  const Latents* cache;
  const int32_t* block_table;
  const float* queries;  // of its first row on, each as long as a latent
  float* out;            // likewise, each of `rank`
  Index first_row, rows, num_earlier, num_heads, rank;
  float scale, cache_scale;

  Index end_of(Index row) const { return num_earlier + (first_row + row) / num_heads + 1; }
  Index num_segments(Index row) const { return ceil_div(end_of(row), kSegmentTokens); }
  Index num_segments() const { return num_segments(rows - 1); }

  // Room for a share of each row.
  Index shares_floats() const { return rows * Share::floats(rank); }
  Share& share(float* shares, Index row) const { return *reinterpret_cast<Share*>(shares + row * Share::floats(rank)); }

  void attend(Index segment, float* shares) const {
    static thread_local Scratch<Input> scratch;
    const Index first_block = segment * kSegmentBlocks, num_tiles = ceil_div(rows, kTileRows);
    const Index num_blocks = std::min(kSegmentBlocks, ceil_div(end_of(rows - 1), kBlockTokens) - first_block);
    const int32_t* blocks = block_table + first_block;
    auto first_of = [&](Index tile) { return rows * tile / num_tiles; };
    Input* numerators = scratch.reserve(num_tiles * kSegmentSums);

    for (Index tile = 0; tile < num_tiles; ++tile) {
      alignas(64) float scores[kSegmentSums];
      score(first_of(tile), first_of(tile + 1), blocks, num_blocks, tile == 0, scores);
      for (Index row = first_of(tile), at = 0; row < first_of(tile + 1); ++row, at += kStrip)
        exponentiate(scores + at, num_blocks, end_of(row) - segment * kSegmentTokens,
                     numerators + tile * kSegmentSums + at, share(shares, row));
    }

    for (Index panel = 0; panel < ceil_div(rank, 2 * kStrip); ++panel) {
      alignas(64) uint32_t values[2][kSegmentBlocks * kStripChunk];
      for (Index index = 0; index < num_blocks; ++index)
        cache->read_values(blocks[index], panel, values[0] + index * kStripChunk, values[1] + index * kStripChunk);
      for (Index tile = 0; tile < num_tiles; ++tile) {
        alignas(64) float sums[2 * kStripSums];
        const Index first = first_of(tile), height = first_of(tile + 1) - first;
        multiply_tile<Bfloat16>(height, numerators + tile * kSegmentSums,
                                {{values[0], values[1]}, num_blocks, kStripChunk}, {{values[0], values[1]}, 0}, sums);
        for (Index row = 0; row < height; ++row) {
          float* to = share(shares, first + row).values() + panel * 2 * kStrip;
          UNROLLED for (int at = 0; at < 2 * kStrip; at += kLanes) store(to + at, load(sums + sum_offset(row, at)));
        }
      }
    }
  }

  // Add a segment's share to the row's running one, which its first segment starts and its last writes out.
  void gather(Index row, Index segment, float* shares, float* running) const {
    if (segment >= num_segments(row)) return;
    Share &own = share(shares, row), &sum = share(running, row);
    if (segment == 0) std::copy_n(&own.peak, Share::floats(rank), &sum.peak);
    else sum.add(own, rank);
    if (segment + 1 == num_segments(row)) sum.write_mean(rank, cache_scale, out + row * rank);
  }

 private:
  using Input = Bfloat16::Input;
  static constexpr Index kSegmentSums = kSegmentBlocks * kStripSums;  // of one tile: [block][row][token]

  // Scores come out in powers of two. A cold tile is the first to read its blocks.
  void score(Index first, Index end, const int32_t* blocks, Index num_blocks, bool cold, float* scores) const {
    static thread_local Scratch<Input> scratch;
    const Index size = cache->size, padded_size = cache->padded_size();
    Input* encoded = scratch.reserve(kTileRows * padded_size);
    for (Index row = first; row < end; ++row)
      for (Index at = 0; at < padded_size; at += kLanes)
        Bfloat16::encode(encoded + input_offset<Bfloat16>(at) + (row - first) * kChunkInputs<Bfloat16>,
                         load_up_to(queries + row * size + at, size - at) * (scale * cache_scale * kLog2E));

    auto keys = [&](Index index) { return cache->block(blocks[std::min(index, num_blocks - 1)]); };
    score_blocks(cache->memory, end - first, encoded, padded_size, 0, num_blocks, cold ? 2 : 0, keys, scores);
  }

  // One row, which sees the segment's first `visible` tokens.
  static void exponentiate(float* scores, Index num_blocks, Index visible, Input* numerators, Share& share) {
    for (Index token = std::max<Index>(visible, 0); token < num_blocks * kBlockTokens; ++token)
      scores[token / kStrip * kStripSums + token % kStrip] = -INFINITY;
    const Index end = num_blocks * kStripSums;
    share.peak = peak_of(scores, end, -INFINITY);
    share.total = exponentiate_row(scores, end, share.peak, numerators);
  }
};
