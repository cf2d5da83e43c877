// The matrix product inside a packed convolution: a block of rows times a panel of filters.
#pragma once

#include "packed.h"

namespace dnc::cpu::packed {

constexpr int kRows = kTileRows;

// A block's left operands: (point, register tile, line, kRows, kLine), so a tile is one stream.
template <class Product>
struct Operands {
  float *data, *units;  // units: (row, point)
  int64_t words, rows;
  int points;
  int64_t point_step = rows * words + kLine;  // the spare line spreads the points over cache sets

  static int64_t offset(int64_t word) { return word / kLine * kRows * kLine + word % kLine; }
  float* row(int r) const { return data + r / kRows * kRows * words + r % kRows * kLine; }

  // Stores kCount runs of values, padded with zeros, `step` apart from `to` on. Their units go to
  // `found`. Each loop is free of the long wait for a sum of lanes, a root and a quotient.
  template <int kCount, class Run>
  DNC_INLINE void put(Run run, float* to, int64_t step, float* __restrict found) const {
    constexpr int kVectors = kLine / kStep, kPer = Product::kPerWord;
    const int64_t depth = kPer * words;
    float factors[kCount] = {};
    if constexpr (Product::kScaled) {
      _Pragma("GCC unroll 1") for (int i = 0; i < kCount; ++i) {
        Floats squares[2 * kVectors] = {};
        for (const float *at = run(i), *end = at + depth; at < end; at += 2 * kLine) {
          DNC_UNROLL for (int v = 0; v < 2 * kVectors; ++v) {
            squares[v] += load(at + v * kStep) * load(at + v * kStep);
          }
        }
        DNC_UNROLL for (int v = 1; v < 2 * kVectors; ++v) squares[0] += squares[v];
        factors[i] = sum_lanes<float>(squares[0]);
      }
      for (int i = 0; i < kCount; ++i) factors[i] = 1 / (found[i] = Product::unit(factors[i]));
    }
    _Pragma("GCC unroll 1") for (int i = 0; i < kCount; ++i, to += step) {
      const Floats factor = broadcast(factors[i]);
      float* line = to;
      for (const float *at = run(i), *end = at + depth; at < end; line += kRows * kLine) {
        DNC_UNROLL for (int v = 0; v < kVectors; ++v, at += kPer * kStep) {
          if constexpr (kPer == 1) {
            store(line + v * kStep, load(at));
          } else {
            store(line + v * kStep, floats_of(Product::pair(load(at), load(at + kStep), factor)));
          }
        }
      }
    }
  }
};

// Cache lines that the next steps will need. The product fetches them, evenly spread over its
// register tiles, so that memory and arithmetic work at the same time.
struct Lookahead {
  const char **next, **end;
  int64_t quota = 0;  // lines for each register tile

  void add(const void* from, int64_t bytes) {
    for (int64_t at = 0; at < bytes; at += 64) *end++ = static_cast<const char*>(from) + at;
  }
};

// Words of a panel that stay in L1 while the rows pass.
constexpr int64_t kChunk = 4096 / kWide;

// out (rows, panel) = the rows at a point, times a panel. Rows come in whole register tiles.
template <class Product>
__attribute__((noinline)) void multiply_panel(const Operands<Product>& operands, int point,
                                              int rows, const float* panel, float* out,
                                              int64_t out_step, Lookahead& lookahead) {
  const int64_t words = operands.words, points = operands.points;
  const int64_t ahead_step = 4 * sizeof(float) * kWide / (rows / kRows);
  const float* const data = operands.data + point * operands.point_step;
  const char** wanted = lookahead.next;
  for (int64_t w = 0; w == 0 || w < words; w += kChunk) {
    const float* const first = panel + (1 + w) * kWide;
    const float* const end = first + std::min(kChunk, words - w) * kWide;
    const auto* ahead = reinterpret_cast<const char*>(std::max(end, first + 64 * kWide));
    for (int top = 0; top < rows; top += kRows) {
      const char** const due = std::min(wanted + lookahead.quota, lookahead.end - 1);
      const float* a = data + top * words + w * kRows;
      typename Product::Sum left[kRows] = {}, right[kRows] = {};
      for (const float* b = first; b < end; a += (kRows - 1) * kLine) {
        _Pragma("GCC unroll 1") for (int quarter = 0; quarter < 4; ++quarter) {
          __builtin_prefetch(ahead += ahead_step, 0, 2);  // the filters' next chunk
          if (wanted < due) {
            __builtin_prefetch(*wanted++, 0, 2);
            __builtin_prefetch(*wanted++, 0, 2);
          }
          DNC_UNROLL for (int i = 0; i < kLine / 4; ++i, ++a, b += kWide) {
            add_step<Product>(a, kLine, b, left, right);
          }
        }
      }
      const float* const units = operands.units + top * points + point;
      const Floats column_units[] = {load(panel), load(panel + kStep)};
      float* to = out + top * out_step;
      DNC_UNROLL for (int r = 0; r < kRows; ++r, to += out_step) {
        DNC_UNROLL for (int v = 0; v < 2; ++v) {
          Floats sum = __builtin_convertvector(v ? right[r] : left[r], Floats);
          if constexpr (Product::kScaled) sum = sum * column_units[v] * units[r * points];
          store(to + v * kStep, w ? sum + load(to + v * kStep) : sum);
        }
      }
    }
  }
  lookahead.next = wanted;
}

}  // namespace dnc::cpu::packed
