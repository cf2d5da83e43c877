// The matrix product inside a packed convolution: a block of rows times a panel of filters.
#pragma once

#include "packed.h"
#include "register_tile.h"

namespace dnc::cpu::packed {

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
    if constexpr (kInHalves<Product>) {
      _Pragma("GCC unroll 1") for (int i = 0; i < kCount; ++i) {
        Floats sizes[4] = {};
        for (const float *at = run(i), *end = at + depth; at < end; at += 4 * kStep) {
          DNC_UNROLL for (int j = 0; j < 4; ++j) sizes[j] =
              Product::grow(sizes[j], load(at + j * kStep));
        }
        const float low = sum_lanes<float>(sizes[0] + sizes[1]),
                    high = sum_lanes<float>(sizes[2] + sizes[3]);
        factors[i] = low > high ? low : high;  // the rotation has spread any NaN over both
      }
    } else if constexpr (Product::kScaled) {
      _Pragma("GCC unroll 1") for (int i = 0; i < kCount; ++i) {
        Floats sizes[2 * kVectors] = {};
        for (const float *at = run(i), *end = at + depth; at < end; at += 2 * kLine) {
          DNC_UNROLL for (int v = 0; v < 2 * kVectors; ++v) {
            sizes[v] = Product::grow(sizes[v], load(at + v * kStep));
          }
        }
        const auto join = [](auto a, auto b) { return Product::join(a, b); };
        DNC_UNROLL for (int v = 1; v < 2 * kVectors; ++v) sizes[0] = join(sizes[0], sizes[v]);
        factors[i] = join_lanes<float>(sizes[0], join);
      }
    }
    if constexpr (Product::kScaled) {
      for (int i = 0; i < kCount; ++i) factors[i] = 1 / (found[i] = Product::unit(factors[i]));
    }
    _Pragma("GCC unroll 1") for (int i = 0; i < kCount; ++i, to += step) {
      const Floats factor = broadcast(factors[i]);
      float* line = to;
      for (const float *at = run(i), *end = at + depth; at < end; line += kRows * kLine) {
        DNC_UNROLL for (int v = 0; v < kVectors; ++v, at += kPer * kStep) {
          const Floats word = word_of<Product>([&](int j) { return load(at + j * kStep); }, factor);
          store(line + v * kStep, kLifted<Product> ? floats_of(bits_of(word) ^ 0x80808080) : word);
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

constexpr int kTileWidth = kMostPanels * kWide;
constexpr int64_t kChunk = kWide < 32 ? 256 : 128;  // words of a panel that the rows pass at a time

// out (rows, kTileWidth) = the rows at a point, times the panels of at most so many `channels`,
// plus any `bias` (kTileWidth) and any `start`, which is laid out as `out` and may be it.
template <class Product>
__attribute__((noinline)) void multiply_panels(const Operands<Product>& operands, int point,
                                               int rows, const float* panels, int channels,
                                               float* out, int64_t out_step, Lookahead& lookahead,
                                               const float* bias = nullptr,
                                               const float* start = nullptr) {
  constexpr int kHead = Layout<Product>::kHead;
  const int64_t words = operands.words, points = operands.points;
  const int64_t panel_step = (kHead + words) * kWide;
  const int64_t ahead_step = 4 * kWide / ceil_div(rows, kRows);
  const float* const data = operands.data + point * operands.point_step;
  const char** wanted = lookahead.next;
  for (int64_t w = 0; w == 0 || w < words; w += kChunk) {
    const float* const first = panels + (kHead + w) * kWide;
    const float* const end = first + std::min(kChunk, words - w) * kWide;
    const float* ahead = w + kChunk < words ? end : panels + kMostPanels * panel_step;
    for (int top = 0; top < rows; top += kRows) {
      const char** const due = std::min(wanted + lookahead.quota, lookahead.end - 1);
      with_tile<Product>(
          rows - top, channels, [&]<class Tile>(Tile tile) __attribute__((always_inline)) {
            if (kLifted<Product> && !w) tile.start_from(panels + kWide, panel_step);
            const float* a = data + top * words + w * kRows;
            for (const float* b = first; b < end; a += (kRows - 1) * kLine) {
              _Pragma("GCC unroll 1") for (int quarter = 0; quarter < 4;
                                           ++quarter, ahead += ahead_step) {
                DNC_UNROLL for (int p = 0; p < Tile::kPanels; ++p) {
                  __builtin_prefetch(ahead + p * panel_step, 0, 2);  // the filters' next chunk
                }
                if (wanted < due) {
                  DNC_UNROLL for (int i = 0; i < 2; ++i) __builtin_prefetch(*wanted++, 0, 2);
                }
                DNC_UNROLL for (int i = 0; i < kLine / 4; ++i, ++a, b += kWide) {
                  tile.add(a, kLine, b, panel_step);
                }
              }
            }
            const float* const units = operands.units + top * points + point;
            float* to = out + top * out_step;
            const float* const base = w ? to : start ? start + top * out_step : nullptr;
            const float* const shift = w ? nullptr : bias;
            DNC_UNROLL for (int r = 0; r < Tile::kCount; ++r, to += out_step) {
              if (r == Tile::kCount - 1 && top + r >= rows) break;  // tiles have even heights
              const float unit = Product::kScaled ? units[r * points] : 1;
              DNC_UNROLL for (int v = 0; v < Tile::kVectors; ++v) {
                Floats sum = tile.sum(r, v);
                const float* const head = panels + tile.place(v, panel_step);
                if constexpr (Product::kScaled) sum = sum * load(head) * unit;
                if (shift) sum += load(shift + v * kStep);
                store(to + v * kStep, base ? sum + load(base + r * out_step + v * kStep) : sum);
              }
            }
          });
    }
  }
  lookahead.next = wanted;
}

}  // namespace dnc::cpu::packed
