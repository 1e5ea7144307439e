// The paged cache of multi-head latent attention, in bfloat16 or FP8: [block][pair of dimensions][token][2].
//
// A block is one strip whose outputs are its tokens, so a tile takes it as keys just as it lies. The same latents are
// the values, for which a tile needs them transposed. That is done as they are read, so that they are stored only once.
//
// Latents are always finite: a tile multiplies those that a row must not see by zero, and they must add nothing.
#pragma once

#include "cache.h"

template <int Distance = 1>
INLINE void transpose(Floats (&rows)[kLanes]) {
  if constexpr (Distance < kLanes) {
    const Ints is_upper = (lane_numbers() & Distance) != 0;
    UNROLLED for (int row = 0; row < kLanes; ++row)
      if (row & Distance) {
        const Floats first = rows[row ^ Distance], second = rows[row];
        rows[row ^ Distance] = is_upper ? swap_lanes<Distance>(second) : first;
        rows[row] = is_upper ? second : swap_lanes<Distance>(first);
      }
    transpose<Distance * 2>(rows);
  }
}

struct Latents {
  CacheMemory memory;
  Index num_blocks, size;

  Index padded_size() const { return round_up(size, 2 * kStrip); }
  Index block(Index number) const { return number * padded_size() * kBlockTokens / 2; }

  void write(Index slot, const float* latent) const {
    const Index word = block(slot / kBlockTokens) + slot % kBlockTokens;
    for (Index at = 0; at < size; at += kLanes)
      memory.scatter<2>(finite_or(load_up_to(latent + at, size - at), 0), 2 * word + at * kStrip, 2 * kStrip);
  }

  // Of one block's 32 dimensions from `32 * panel` on, a chunk whose outputs are the even ones, and one with the odd.
  void read_values(Index number, Index panel, uint32_t* even, uint32_t* odd) const {
    constexpr Index kWords = kStrip * kBlockTokens;
    alignas(64) uint32_t room[kWords];
    const uint32_t* from = memory.read(block(number) + panel * kWords, kWords, room);
    for (int first_pair = 0; first_pair < kStrip; first_pair += kLanes)
      for (int first_token = 0; first_token < kBlockTokens; first_token += kLanes) {
        Floats square[kLanes];
        UNROLLED for (int pair = 0; pair < kLanes; ++pair)
          square[pair] = load(from + (first_pair + pair) * kBlockTokens + first_token);
        transpose(square);
        UNROLLED for (int token = 0; token < kLanes; token += 2) {
          const Words first = (Words)square[token], second = (Words)square[token + 1];
          const int at = (first_token + token) / 2 * kStrip + first_pair;
          store(even + at, (first & 0xffff) | second << 16);
          store(odd + at, first >> 16 | (second & 0xffff0000));
        }
      }
  }
};
