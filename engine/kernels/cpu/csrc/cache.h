// The paged KV cache, in bfloat16 or FP8, laid out so that a tile can take keys and values as its weights.
//
//   [block][kv head][keys, values]
//   keys    [pair of dimensions][token][2]                 one strip, whose outputs are the block's tokens
//   values  [16 dimensions][pair of tokens][dimension][2]  one chunk of each strip, whose outputs are dimensions
//
// Values are always finite: a tile multiplies those that a row must not see by zero, and they must add nothing.
// So are keys, whose memory a layer of another shape may take for values. A huge key still spoils its own sequence.
//
// FP8 has the same order, with a byte for each element. It is widened a little at a time, just before a tile reads it.
#pragma once

#include "e4m3.h"
#include "tile.h"

constexpr int kBlockTokens = 16;
static_assert(kBlockTokens == kStrip && kBlockTokens == kChunkInputs<Bfloat16>);

// What the elements of a cache are. Offsets and sizes count words of bfloat16, whatever is stored.
struct CacheMemory {
  char* bytes;
  Index is_fp8;

  Index word_bytes() const { return is_fp8 ? 2 : 4; }
  const uint32_t* address(Index word) const { return reinterpret_cast<const uint32_t*>(bytes + word * word_bytes()); }

  // So many words as bfloat16: where they lie, or widened into `room`.
  const uint32_t* read(Index word, Index count, uint32_t* room) const {
    if (!is_fp8) return address(word);
    widen_e4m3(address(word), count, room);
    return room;
  }

  // Runs of `Run` finite elements, the first at element `first` and each `stride` after the last. Only those are
  // touched, because another thread may be writing the token that shares a word with them.
  template <int Run>
  void scatter(Floats values, Index first, Index stride) const {
    auto put = [&](auto narrow) {
      constexpr int kBytes = sizeof narrow / kLanes;
      for (int lane = 0; lane < kLanes; lane += Run)
        std::memcpy(bytes + (first + lane / Run * stride) * kBytes, reinterpret_cast<char*>(&narrow) + lane * kBytes,
                    Run * kBytes);
    };
    is_fp8 ? put(to_e4m3(values)) : put(to_bfloat16(values));
  }
};

INLINE Floats finite_or(Floats values, float fill) { return magnitude(values) < 3e38f ? values : splat(fill); }

// The cache keeps only finite numbers, so a token whose `inputs` have any other gets NaN in its result this way.
inline void pass_on_nan(const float* inputs, Index width, Index num_tokens, float* out, Index out_width) {
  for (Index token = 0; token < num_tokens; ++token) {
    Words seen{};
    for (Index at = 0; at < width; at += kLanes)
      seen |= (Words)(load_up_to(inputs + token * width + at, width - at) * 0.f);
    uint32_t any = 0;
    for (int lane = 0; lane < kLanes; ++lane) any |= seen[lane];
    if (any << 1) out[token * out_width] = NAN;  // a finite number times zero has no bit but its sign
  }
}

struct Cache {
  CacheMemory memory;
  Index num_blocks, num_kv_heads, head_dim;

  Index padded_dim() const { return round_up(head_dim, 2 * kStrip); }
  Index page_words() const { return padded_dim() * kBlockTokens / 2; }  // one head's keys, or values, in one block
  Index block_words() const { return num_kv_heads * 2 * page_words(); }
  Index keys(Index block, Index head) const { return block * block_words() + head * 2 * page_words(); }
  Index values(Index block, Index head) const { return keys(block, head) + page_words(); }

  void write(Index slot, Index kv_head, const float* key, const float* value) const {
    const Index block = slot / kBlockTokens, token = slot % kBlockTokens, length = head_dim;
    const Index key_word = keys(block, kv_head) + token, value_word = values(block, kv_head) + token / 2 * kStrip;
    for (Index at = 0; at < length; at += kLanes) {
      memory.scatter<2>(finite_or(load_up_to(key + at, length - at), 3e38f), 2 * key_word + at * kStrip, 2 * kStrip);
      memory.scatter<1>(finite_or(load_up_to(value + at, length - at), 0),
                        2 * (value_word + at / kStrip * kStripChunk + at % kStrip) + token % 2, 2);
    }
  }
};

// The scores of a tile of queries, [block][row][token], for the blocks from `first`, which is even, to `end`.
// `page(index)` is where a block's keys start. Those `distance` blocks on are fetched meanwhile, unless that is 0.
template <class Page>
INLINE void score_blocks(const CacheMemory& memory, Index rows, const Bfloat16::Input* queries, Index padded_dim,
                         Index first, Index end, Index distance, Page page, float* scores) {
  static thread_local Scratch<uint32_t> scratch;
  const Index words = padded_dim * kBlockTokens / 2, fetch_step = distance ? kStrip * memory.word_bytes() : 0;
  uint32_t* room = scratch.reserve(2 * words);
  for (Index index = first; index < end; index += 2) {
    Strips strips{{memory.read(page(index), words, room), memory.read(page(index + 1), words, room + words)},
                  padded_dim / kChunkInputs<Bfloat16>, kStripChunk};
    Lookahead ahead{{memory.address(page(index + distance)), memory.address(page(index + distance + 1))}, fetch_step};
    multiply_tile<Bfloat16>(rows, queries, strips, ahead, scores + index * kStripSums);
  }
}
