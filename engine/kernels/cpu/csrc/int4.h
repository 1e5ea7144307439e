// Bfloat16 weights as 4-bit codes, with a scale for each turned group. cpu/int4.py has the method and its constants.
#pragma once

#include "pack.h"
#include "pool.h"
#include "quantize.h"

// For each band of rows and each input, add up the share of a row's sum of squares that the input has: [band][input].
inline void sum_input_shares(Pool* pool, const uint16_t* weights, Index outputs, Index inputs, Index band_rows,
                             float* shares) {
  pool->run(ceil_div(outputs, band_rows), [&](Index band) {
    std::vector<float> row(round_up(inputs, kLanes));
    float* sums = shares + band * inputs;
    for (Index output = band * band_rows; output < std::min(outputs, (band + 1) * band_rows); ++output) {
      widen_row(weights + output * inputs, inputs, row.data());
      Floats squares{};
      for (Index at = 0; at < inputs; at += kLanes) squares = multiply_add(load(&row[at]), load(&row[at]), squares);
      const float factor = 1 / std::max(sum_of(squares), 1e-30f);
      for (Index at = 0, left = inputs; left > 0; at += kLanes, left -= kLanes)
        store_up_to(sums + at, left, load(&row[at]) * load(&row[at]) * factor + load_up_to(sums + at, left));
    }
  });
}

struct Codebook {
  static constexpr int kVectors = kGroup / kLanes;

  int32_t values[16];  // rising
  float peaks[6];      // what a group's largest weight may be scaled to

  // Write the group's codes, two to a byte, and return their scale.
  float quantize(const float* group, uint8_t* pairs) const {
    Floats highs{}, lows{};
    UNROLLED for (int v = 0; v < kVectors; ++v)
      highs = maximum(load(group + v * kLanes), highs), lows = maximum(-load(group + v * kLanes), lows);
    const float high = std::max(max_of(highs), 1e-30f), low = max_of(lows), largest = high > low ? high : -low;

    Ints best[kVectors] = {};
    float best_fit = -1, best_scale = 0;
    for (float peak : peaks) {
      Floats scaled[kVectors], products{}, squares{};
      Ints nearest[kVectors];
      UNROLLED for (int v = 0; v < kVectors; ++v) scaled[v] = load(group + v * kLanes) * (peak / largest);
      find_nearest(scaled, nearest);
      UNROLLED for (int v = 0; v < kVectors; ++v) {
        const Floats found = __builtin_convertvector(nearest[v] >> 4, Floats);
        products = multiply_add(found, load(group + v * kLanes), products);
        squares = multiply_add(found, found, squares);
      }
      // With the scale of least squares, the error is the group's sum of squares less `fit`. A NaN wins.
      const float product = sum_of(products), scale = product / sum_of(squares), fit = product * scale;
      if (fit <= best_fit) continue;
      best_fit = fit, best_scale = scale;
      std::copy_n(nearest, kVectors, best);
    }
    const int32_t* codes = reinterpret_cast<const int32_t*>(best);
    for (int at = 0; at < kGroup; at += 2) pairs[at / 2] = (codes[at] & 15) | (codes[at + 1] & 15) << 4;
    return best_scale;
  }

 private:
  // Each result is 16 times the nearest value, plus its code.
  INLINE void find_nearest(const Floats (&weights)[kVectors], Ints (&nearest)[kVectors]) const {
    UNROLLED for (int v = 0; v < kVectors; ++v) nearest[v] = Ints{} + values[0] * 16;
    UNROLLED for (int code = 1; code < 16; ++code) {
      const Floats midpoint = splat((values[code - 1] + values[code]) * 0.5f);
      const Ints result = Ints{} + (values[code] * 16 + code);
      UNROLLED for (int v = 0; v < kVectors; ++v) nearest[v] = weights[v] > midpoint ? result : nearest[v];
    }
  }
};

// Multiply each input's weights by its factor, turn them and quantize them. Rows are padded to whole groups.
inline void quantize_int4(Pool* pool, const Codebook* its_codebook, const uint16_t* weights, const float* factors,
                          Index outputs, Index inputs, uint8_t* codes, float* scales) {
  const Index padded = round_up(inputs, kGroup);
  pool->run_rows(outputs, inputs, [&](Index output) {
    static thread_local Scratch<float> scratch;
    const Codebook codebook = *its_codebook;  // a copy, which the compiler knows that no store changes
    float* row = scratch.reserve(padded);
    widen_row(weights + output * inputs, inputs, row);
    for (Index at = 0; at < inputs; at += kLanes) store(row + at, load(row + at) * load_up_to(factors + at, inputs - at));
    turn_groups(row, inputs, row);
    for (Index at = output * padded, start = 0; start < padded; at += kGroup, start += kGroup)
      scales[at / kGroup] = codebook.quantize(row + start, codes + at / 2);
  });
}
