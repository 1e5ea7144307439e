// The one inner loop of every product, attention's included: a few rows of activations times two strips of weights.
//
// Each output is summed by one accumulator, from the first input to the last. So its bits do not depend on how many
// rows share its tile, on its place among them, or on the thread.
//
//   strip        16 outputs: [chunk][word][output]. Its chunks need not be adjacent.
//   activations  [chunk][kTileRows][input]
//   sums         [strip][kTileRows][output]
#pragma once

#include <array>

#include "formats.h"

constexpr int kStrip = 16;
constexpr int kChunkWords = 8;
constexpr int kStripChunk = kChunkWords * kStrip;  // in words
constexpr int kTileRows = kRegisters * 3 / 8;      // two vectors a row fill three quarters of the registers
constexpr int kStripSums = kTileRows * kStrip;

template <class Format>
constexpr int kChunkInputs = kChunkWords * 4 / sizeof(typename Format::Weight);

// Where an input of the tile's first row is kept. The other rows follow, `kChunkInputs` apart.
template <class Format>
constexpr Index input_offset(size_t input) {
  return input / kChunkInputs<Format> * kTileRows * kChunkInputs<Format> + input % kChunkInputs<Format>;
}

constexpr int sum_offset(int row, int output) { return output / kStrip * kStripSums + row * kStrip + output % kStrip; }

struct Strips {
  const uint32_t* starts[2];
  Index num_chunks;
  Index chunk_stride;                     // in words
  const int32_t* block_table = nullptr;  // where each chunk lies; without one, they lie in order

  Index offset(Index chunk) const { return (block_table ? block_table[chunk] : chunk) * chunk_stride; }
};

// Two stretches of memory to fetch for later, a little with each word so that they arrive behind the arithmetic.
// Where the strips have a block table, the stretches follow it, `kChunksAhead` entries on.
constexpr Index kChunksAhead = 8;
struct Lookahead {
  const uint32_t* starts[2];
  Index bytes_per_word;  // of each; at most a cache line
};

// As many vectors of outputs at once as leave registers for their weights, an input and a temporary.
constexpr int vectors_at_once(int rows) {
  int vectors = 2 * kStrip / kLanes;
  while (vectors * (rows + 1) + 2 > kRegisters) vectors /= 2;
  return vectors;
}

template <class Format, int Rows>
void multiply_rows(const typename Format::Input* activations, const Strips& strips, const Lookahead& ahead,
                   float* sums) {
  constexpr int kVectors = vectors_at_once(Rows), kPasses = 2 * kStrip / (kVectors * kLanes);
  constexpr int kRowBytes = kChunkWords * Format::kPhases * 4;
  const Index fetch_step = ahead.bytes_per_word, to_second = (ahead.starts[1] - ahead.starts[0]) * sizeof(uint32_t);

  for (int first = 0; first < 2 * kStrip; first += kVectors * kLanes) {
    typename Format::Sums totals[Rows][kVectors];
    UNROLLED for (int row = 0; row < Rows; ++row)
      UNROLLED for (int v = 0; v < kVectors; ++v) totals[row][v] = typename Format::Sums{};
    const uint32_t* starts[2] = {strips.starts[first / kStrip] + first % kStrip, strips.starts[1]};
    const char *fetch_start = reinterpret_cast<const char*>(ahead.starts[first / kStrip]), *fetch = fetch_start;

    for (Index chunk = 0; chunk < strips.num_chunks; ++chunk) {
      const char* inputs = reinterpret_cast<const char*>(activations) + chunk * kTileRows * kRowBytes;
      Index at = strips.offset(chunk);
      if (strips.block_table)
        fetch = fetch_start + strips.offset(std::min(chunk + kChunksAhead, strips.num_chunks - 1)) * sizeof(uint32_t);
      _Pragma("GCC unroll 4") for (int word = 0; word < kChunkWords; ++word, at += kStrip) {
        __builtin_prefetch(fetch, 0, 2);
        if (kPasses == 1) __builtin_prefetch(fetch + to_second, 0, 2);
        fetch += fetch_step;
        UNROLLED for (int phase = 0; phase < Format::kPhases; ++phase, inputs += 4) {
          Words weights[kVectors];
          UNROLLED for (int v = 0; v < kVectors; ++v)
            weights[v] = Format::unpack(load<Words>(starts[v * kLanes / kStrip] + at + v * kLanes % kStrip), phase);
          UNROLLED for (int row = 0; row < Rows; ++row) {
            Words input = load<uint32_t>(inputs + row * kRowBytes) + Words{};
            UNROLLED for (int v = 0; v < kVectors; ++v)
              totals[row][v] = Format::accumulate(totals[row][v], weights[v], input);
          }
          // Load the weights again for the next phase: keeping them would spill sums.
          if constexpr (Rows > 1) asm volatile("" ::: "memory");
        }
      }
    }

    UNROLLED for (int row = 0; row < Rows; ++row)
      UNROLLED for (int v = 0; v < kVectors; ++v)
        store(sums + sum_offset(row, first) + sum_offset(0, v * kLanes),
              __builtin_convertvector(totals[row][v], Floats));
  }
}

template <class Format, int... Fewer>
constexpr auto tiles_by_height(std::integer_sequence<int, Fewer...>) {
  return std::array{multiply_rows<Format, Fewer + 1>...};
}

template <class Format>
INLINE void multiply_tile(Index rows, const typename Format::Input* activations, const Strips& strips,
                          const Lookahead& ahead, float* sums) {
  static constexpr auto tiles = tiles_by_height<Format>(std::make_integer_sequence<int, kTileRows>());
  tiles[rows - 1](activations, strips, ahead, sums);
}
