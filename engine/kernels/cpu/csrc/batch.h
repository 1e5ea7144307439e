// `PagedBatch` of backend.py, as one group of layers reads it.
#pragma once

#include <stdexcept>

#include "cache.h"

inline void require(bool holds, const char* message) {
  if (!holds) throw std::out_of_range(message);
}

inline bool all_below(const int32_t* values, Index count, Index limit) {
  return std::all_of(values, values + count, [=](Index value) { return 0 <= value && value < limit; });
}

struct Batch {
  const int32_t *positions, *slots, *query_starts, *context_lengths, *block_tables;
  Index num_tokens, num_sequences, table_width;
  const int32_t *state_sources, *state_targets;
  const int32_t* last_visible;  // may be null

  Index num_queries(Index sequence) const { return query_starts[sequence + 1] - query_starts[sequence]; }
  const int32_t* block_table(Index sequence) const { return block_tables + sequence * table_width; }

  void check_indices(Index num_blocks) const {
    require(all_below(slots, num_tokens, num_blocks * kBlockTokens), "a slot is outside the cache");
    require(query_starts[0] == 0 && query_starts[num_sequences] <= num_tokens,
            "the query starts are outside the tokens");
    for (Index sequence = 0; sequence < num_sequences; ++sequence) {
      Index length = context_lengths[sequence], blocks = ceil_div(length, kBlockTokens);
      require(0 <= num_queries(sequence) && num_queries(sequence) <= length, "a sequence's queries exceed its context");
      require(blocks <= table_width, "a context is longer than its block table");
      require(all_below(block_table(sequence), blocks, num_blocks), "a block is outside the cache");
    }
  }
};
