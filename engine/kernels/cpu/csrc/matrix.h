// Packed weights. A panel is the two strips of one tile: [strip of the two][panel][chunk][word][output]. A thread so
// reads two long streams at once, which a core fetches from memory faster than one.
//
// A gated pair has the gate in each panel's first strip and the other matrix in its second. Padding is zeros.
// The members of a stack, such as a layer's experts, lie as if their panels were those of one matrix.
#pragma once

#include <stdexcept>
#include <type_traits>

#include "pool.h"
#include "quantize.h"
#include "tile.h"

template <class Format>
constexpr bool kQuantized = std::is_same_v<Format, Int8>;

template <class Format>
struct Matrix {
  using Weight = typename Format::Weight;
  static constexpr int kWordInputs = 4 / sizeof(Weight);

  uint32_t* words;
  float* scales;  // [panel][strip][output]; int8 only
  float* biases;  // likewise; may be null
  Index outputs, inputs;
  Index gated;
  Index stack;  // how many members there are; `outputs` counts those of one

  Index padded_inputs() const { return round_up(inputs, kGroup); }
  Index num_chunks() const { return padded_inputs() / kChunkInputs<Format>; }
  Index panel_outputs() const { return gated ? kStrip : 2 * kStrip; }
  Index num_panels() const { return ceil_div(outputs, panel_outputs()); }
  Index strip_words() const { return num_chunks() * kStripChunk; }
  uint32_t* strip(Index panel, Index which) const {
    return words + (which * stack * num_panels() + panel) * strip_words();
  }

  // Everything else here is about the first member, so this gives a matrix that begins at another.
  Matrix member(Index index) const {
    const Index panels = index * num_panels(), columns = panels * 2 * kStrip;
    return {strip(panels, 0), scales ? scales + columns : nullptr, biases ? biases + columns : nullptr,
            outputs, inputs, gated, stack};
  }

  // An output's index among all the strips' outputs. `half` is 1 for the second matrix of a gated pair.
  Index column(Index output, Index half) const {
    return gated ? (output / kStrip * 2 + half) * kStrip + output % kStrip : output;
  }

  // The rest of its words follow, `kStrip` apart.
  uint32_t* first_word(Index column) const {
    return strip(column / (2 * kStrip), column / kStrip % 2) + column % kStrip;
  }
};

inline float widen(uint16_t bfloat16) {
  uint32_t bits = uint32_t(bfloat16) << 16;
  return load<float>(&bits);
}

// Fill one half of one member from bfloat16 [outputs][inputs] weights and optional biases.
template <class Format>
void pack(Pool* pool, const Matrix<Format>* stack, Index member, Index half, const uint16_t* weights,
          const float* biases) {
  const Matrix<Format> matrix = stack->member(member);
  const Index inputs = matrix.inputs, num_words = matrix.padded_inputs() / matrix.kWordInputs;
  pool->run(ceil_div(matrix.outputs, kStrip), [&](Index strip) {
    std::vector<typename Format::Weight> row(matrix.padded_inputs());
    std::vector<float> wide(kQuantized<Format> ? inputs : 0);
    for (Index output = strip * kStrip; output < std::min(matrix.outputs, (strip + 1) * kStrip); ++output) {
      const uint16_t* source = weights + output * inputs;
      Index column = matrix.column(output, half);
      if constexpr (kQuantized<Format>) {
        std::transform(source, source + inputs, wide.begin(), widen);
        auto emit = [&](Index at, Ints values) { store(&row[at], __builtin_convertvector(values, Bytes)); };
        matrix.scales[column] = quantize_row(wide.data(), inputs, emit).scale;
      } else {
        std::copy_n(source, inputs, row.begin());
      }
      uint32_t* words = matrix.first_word(column);
      for (Index word = 0; word < num_words; ++word)
        words[word * kStrip] = load<uint32_t>(&row[word * matrix.kWordInputs]);
      if (biases) matrix.biases[column] = biases[output];
    }
  });
}

template <class Format>
void embed(Pool* pool, const Matrix<Format>* matrix, const void* token_ids, Index id_bytes, Index tokens, float* out) {
  auto token_id = [&](Index token) -> Index {
    const char* at = static_cast<const char*>(token_ids) + token * id_bytes;
    return id_bytes == 4 ? load<int32_t>(at) : load<int64_t>(at);
  };
  for (Index token = 0; token < tokens; ++token)
    if (token_id(token) < 0 || token_id(token) >= matrix->outputs)
      throw std::out_of_range("a token id is outside the vocabulary");

  pool->run_rows(tokens, matrix->inputs, [&](Index token) {
    static thread_local Scratch<float> scratch;
    const Index padded = matrix->padded_inputs();
    float* row = scratch.reserve(padded);
    const uint32_t* words = matrix->first_word(token_id(token));
    for (Index at = 0; at < padded; at += matrix->kWordInputs) {
      typename Format::Weight weights[Matrix<Format>::kWordInputs];
      store(weights, words[at / matrix->kWordInputs * kStrip]);
      for (int i = 0; i < matrix->kWordInputs; ++i)
        row[at + i] = kQuantized<Format> ? weights[i] * matrix->scales[token_id(token)] : widen(weights[i]);
    }
    if (kQuantized<Format>) turn_groups(row, padded, row);
    std::copy_n(row, matrix->inputs, out + token * matrix->inputs);
  });
}
