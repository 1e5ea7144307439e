// Weights into a packed matrix, and rows out of it again.
#pragma once

#include <stdexcept>

#include "matrix.h"

// One half of one member. Each array has a row for each output, and may be null, but for the weights.
struct Unpacked {
  const uint8_t* weights;  // the codes of a grouped format; bfloat16 for the others
  const float* scales;
  const uint16_t* group_scales;
  const uint8_t* group_zeros;
  const float* biases;
  Index row_bytes, num_groups;
};

inline float widen(uint16_t bfloat16) {
  uint32_t bits = uint32_t(bfloat16) << 16;
  return load<float>(&bits);
}

inline void widen_row(const uint16_t* from, Index length, float* to) {
  Index at = 0;
  for (; at + kLanes <= length; at += kLanes)
    store(to + at, __builtin_convertvector(load<Shorts>(from + at), Words) << 16);
  std::transform(from + at, from + length, to + at, widen);
}

template <class Format>
void pack(Pool* pool, const Matrix<Format>* stack, Index member, Index half, const Unpacked* source) {
  constexpr bool kQuantizes = std::is_same_v<Format, Int8>;
  constexpr int kPieceBytes = Matrix<Format>::kPieceBytes;
  const Matrix<Format> matrix = stack->member(member);
  const Index depth = matrix.depth, padded = matrix.padded_depth();
  pool->run(ceil_div(matrix.outputs, kStrip), [&](Index strip) {
    std::vector<uint8_t> row(padded * 4 / Format::kWordInputs);
    std::vector<float> wide(kQuantizes ? padded : 0);
    for (Index output = strip * kStrip; output < std::min(matrix.outputs, (strip + 1) * kStrip); ++output) {
      const uint8_t* weights = source->weights + output * source->row_bytes;
      const Index column = matrix.column(output, half);
      if constexpr (kQuantizes) {
        widen_row(reinterpret_cast<const uint16_t*>(weights), depth, wide.data());
        turn_groups(wide.data(), depth, wide.data());
        auto emit = [&](Index at, Ints values) { store(&row[at], __builtin_convertvector(values, Bytes)); };
        matrix.scales[column] = quantize_run(wide.data(), 0, padded, emit).scale;
      } else {
        std::copy_n(weights, source->row_bytes, row.begin());
      }
      const auto place = matrix.bytes_of(column);
      const uint8_t* bytes = row.data();
      for (size_t word = 0, end = row.size(); word < end; word += 4)
        UNROLLED for (size_t at = 0; at < 4; at += kPieceBytes)
          std::memcpy(place(word) + at * kLanes, bytes + word + at, kPieceBytes);

      if (source->scales) matrix.scales[column] = source->scales[output];
      if (source->biases) matrix.biases[column] = source->biases[output];
      for (Index group = 0, to = matrix.first_group(column); group < source->num_groups; ++group, to += 2 * kStrip) {
        const Index from = output * source->num_groups + group;
        matrix.group_scales[to] = source->group_scales[from];
        if (source->group_zeros) matrix.group_zeros[to] = source->group_zeros[from];
      }
    }
  });
}

// An output's `padded_depth()` weights, as they meet prepared activations.
template <class Format>
void unpack_row(const Matrix<Format>& matrix, Index output, float* row) {
  const auto place = matrix.bytes_of(output);
  const Index padded = matrix.padded_depth();
  if constexpr (Format::kIsGrouped) {
    for (Index start = 0, group = matrix.first_group(output); start < padded; group += 2 * kStrip) {
      const float scale = widen_float16(Shorts{} + matrix.group_scales[group])[0] * matrix.scales[output];
      const float zero = matrix.group_zeros ? matrix.group_zeros[group] : matrix.zero;
      for (const Index end = std::min(start + matrix.group_size, padded); start < end; ++start) {
        const uint8_t code = Format::kWordInputs == 8 ? *place(start / 2) >> start % 2 * 4 & 15 : *place(start);
        row[start] = (matrix.format.value_of(code) - zero) * scale;
      }
    }
  } else if constexpr (Format::kHasIntegers) {
    for (Index at = 0; at < padded; ++at) row[at] = int8_t(*place(at)) * matrix.scales[output];
  } else {
    for (Index at = 0; at < padded; ++at) row[at] = widen(load<uint16_t>(place(2 * at)));
  }
}

// The matrix has no order.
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
    float* row = scratch.reserve(matrix->padded_depth());
    unpack_row(*matrix, token_id(token), row);
    if (matrix->is_turned) turn_groups(row, matrix->padded_depth(), row);
    if (matrix->input_scales) std::transform(row, row + matrix->inputs, matrix->input_scales, row, std::multiplies());
    std::copy_n(row, matrix->inputs, out + token * matrix->inputs);
  });
}
