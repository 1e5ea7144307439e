// The slots in which one recurrent layer keeps its sequences' states.
#pragma once

#include "attention.h"

struct States {
  float* slots;
  Index num_slots, slot_size;

  float* slot(Index number) const { return slots + number * slot_size; }

  void check_indices(const Batch& batch) const {
    auto is_slot = [this](Index number) { return 0 <= number && number < num_slots; };
    const int32_t *starts = batch.query_starts, *last = starts + batch.num_sequences;
    if (*starts != 0 || *last > batch.num_tokens || !std::is_sorted(starts, last + 1))
      throw std::out_of_range("the query starts are outside the tokens");
    if (!std::all_of(batch.state_sources, batch.state_sources + batch.num_sequences, is_slot) ||
        !std::all_of(batch.state_targets, batch.state_targets + batch.num_tokens, is_slot))
      throw std::out_of_range("a state's slot is outside the cache");
  }
};
