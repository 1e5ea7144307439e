// Packed weights. A panel is the two strips of one tile: [strip of the two][panel][chunk][word][output]. A thread so
// reads two long streams at once, which a core fetches from memory faster than one.
//
// A gated pair has the gate in each panel's first strip and the other matrix in its second. Padding is zeros.
// The members of a stack, such as a layer's experts, lie as if their panels were those of one matrix.
#pragma once

#include <type_traits>

#include "pool.h"
#include "tile.h"

// Every format has all these fields; pointers that it has no use for are null.
template <class Format>
struct Matrix {
  uint32_t* words;
  float* scales;           // [panel][strip][output]
  float* biases;           // likewise
  uint16_t* group_scales;  // float16 [panel][group][strip][output]
  uint8_t* group_zeros;    // likewise
  int32_t* order;          // [member][depth]: the input that each weight of a row multiplies
  float* input_scales;     // [member][depth]: a factor for each input
  Index outputs, inputs;
  Index depth;  // the weights in a row: as many as there are inputs, unless there is an order
  Index gated;
  Index stack;  // how many members there are; `outputs` counts those of one
  Index group_size;
  Index zero;       // of every group, unless they have their own
  Index is_turned;  // see quantize.h
  Format format;

  Index padded_depth() const { return round_up(depth, kGroup); }
  Index num_groups() const { return std::max<Index>(1, ceil_div(padded_depth(), group_size)); }
  Index num_chunks() const { return padded_depth() / kChunkInputs<Format>; }
  Index panel_outputs() const { return gated ? kStrip : 2 * kStrip; }
  Index num_panels() const { return ceil_div(outputs, panel_outputs()); }
  Index strip_words() const { return num_chunks() * kStripChunk; }
  uint32_t* strip(Index panel, Index which) const {
    return words + (which * stack * num_panels() + panel) * strip_words();
  }

  // Everything else here is about the first member, so this gives a matrix that begins at another.
  Matrix member(Index index) const {
    const Index panels = index * num_panels(), columns = panels * 2 * kStrip;
    auto skip = [](auto*& pointer, Index count) { pointer += pointer ? count : 0; };
    Matrix moved = *this;
    moved.words = strip(panels, 0);
    skip(moved.scales, columns), skip(moved.biases, columns);
    skip(moved.group_scales, columns * num_groups()), skip(moved.group_zeros, columns * num_groups());
    skip(moved.order, index * depth), skip(moved.input_scales, index * depth);
    return moved;
  }

  // An output's index among all the strips' outputs. `half` is 1 for the second matrix of a gated pair.
  Index column(Index output, Index half) const {
    return gated ? (output / kStrip * 2 + half) * kStrip + output % kStrip : output;
  }

  // An output's weights are kept in pieces of this many bytes.
  static constexpr int kPieceBytes = std::is_same_v<Format, Fp8> ? 4 / Format::kPhases : 4;

  // Gives the place of each byte of an output's weights.
  auto bytes_of(Index column) const {
    uint32_t* vector = strip(column / (2 * kStrip), column / kStrip % 2) + column % kStrip / kLanes * kLanes;
    return [first = reinterpret_cast<uint8_t*>(vector) + column % kLanes * kPieceBytes](size_t byte) {
      return first + byte / 4 * 4 * kStrip + byte % 4 / kPieceBytes * kPieceBytes * kLanes + byte % kPieceBytes;
    };
  }

  // Of an output's first scale and zero. Those of its other groups follow, a panel's outputs apart.
  Index first_group(Index column) const {
    return column / (2 * kStrip) * num_groups() * 2 * kStrip + column % (2 * kStrip);
  }

  Groups<Format> groups(Index panel) const {
    if constexpr (Format::kIsGrouped) {
      const Index at = first_group(panel * 2 * kStrip);
      const uint8_t* zeros = group_zeros ? group_zeros + at : nullptr;
      return {format, group_size, group_scales + at, zeros, float(zero + Format::kWeightOffset), nullptr};
    } else {
      return {};
    }
  }

  // A token's activations as the weights expect them, filled with zeros to `padded_depth()`. `spare` has that length.
  const float* prepare(const float* row, float* spare) const {
    if (order) {
      for (Index at = 0; at < depth; ++at) spare[at] = row[order[at]];
      row = spare;
    }
    if (input_scales) {
      for (Index at = 0, left = depth; left > 0; at += kLanes, left -= kLanes)
        store(spare + at, load_up_to(row + at, left) * load_up_to(input_scales + at, left));
      row = spare;
    }
    if (is_turned) return turn_groups(row, depth, spare), spare;
    if (depth == padded_depth()) return row;
    if (row != spare) std::copy_n(row, depth, spare);
    std::fill(spare + depth, spare + padded_depth(), 0.f);
    return spare;
  }
};
