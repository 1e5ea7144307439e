// The paged KV cache, in bfloat16, laid out so that a tile can take keys and values as its weights.
//
//   [block][kv head][keys, values]
//   keys    [pair of dimensions][token][2]                 one strip, whose outputs are the block's tokens
//   values  [16 dimensions][pair of tokens][dimension][2]  one chunk of each strip, whose outputs are dimensions
//
// Values are always finite: a tile multiplies those that a row must not see by zero, and they must add nothing.
// So are keys, whose memory a layer of another shape may take for values. A huge key still spoils its own sequence.
#pragma once

#include "tile.h"

constexpr int kBlockTokens = 16;
static_assert(kBlockTokens == kStrip && kBlockTokens == kChunkInputs<Bfloat16>);

struct Cache {
  uint32_t* words;
  Index num_blocks, num_kv_heads, head_dim;

  Index padded_dim() const { return round_up(head_dim, 2 * kStrip); }
  Index page_words() const { return padded_dim() * kBlockTokens / 2; }  // one head's keys, or values, in one block
  Index block_words() const { return num_kv_heads * 2 * page_words(); }
  uint32_t* keys(Index block, Index head) const { return words + block * block_words() + head * 2 * page_words(); }
  uint32_t* values(Index block, Index head) const { return keys(block, head) + page_words(); }

  void write(Index slot, Index kv_head, const float* key, const float* value) const {
    const Index block = slot / kBlockTokens, token = slot % kBlockTokens, length = head_dim;
    uint32_t* key_words = keys(block, kv_head) + token;
    uint32_t* value_words = values(block, kv_head) + token / 2 * kStrip;
    for (Index at = 0; at < length; at += kLanes) {
      uint32_t pairs[kLanes / 2];
      const Floats keys = load_up_to(key + at, length - at);
      store(pairs, to_bfloat16(magnitude(keys) < 3e38f ? keys : splat(3e38f)));
      for (int pair = 0; pair < kLanes / 2; ++pair) key_words[(at / 2 + pair) * kStrip] = pairs[pair];

      // Half a word at a time, because another thread may be writing the token that shares it.
      Floats wide = load_up_to(value + at, length - at);
      Shorts narrow = to_bfloat16(magnitude(wide) < 3e38f ? wide : Floats{});
      auto* halves = reinterpret_cast<uint16_t*>(value_words + at / kStrip * kStripChunk + at % kStrip) + token % 2;
      for (int lane = 0; lane < kLanes; ++lane) halves[2 * lane] = narrow[lane];
    }
  }
};
