// Matrix products in any kind of product, on the packed convolution's operands and register tiles.
//
// The depth is cut into slabs, and each slab of a row or a column has a unit of its own. So a wide
// layer's input can be narrowed and multiplied a slab at a time, and never be whole in memory.
#pragma once

#include "simd.h"

namespace dnc::cpu {

constexpr int kBlockRows = 96;  // of a left operand, at most
constexpr int kWidestSlab = 512;
constexpr int kColumnRun = 32;  // a product writes whole runs of columns

// A view of floats. One of the two steps is 1.
struct Matrix {
  const float* data;
  int64_t rows, columns, row_step, column_step = 1;

  const float* row(int64_t r) const { return data + r * row_step; }
  Matrix transposed() const { return {data, columns, rows, column_step, row_step}; }
  Matrix some_rows(int64_t first, int64_t count) const {
    return {row(first), count, columns, row_step, column_step};
  }
  Matrix some_columns(int64_t first, int64_t count) const {
    return transposed().some_rows(first, count).transposed();
  }
};

// As even as whole lines of 8-bit values allow. ops/tokens/matrices.py counts alike.
struct Slabs {
  int64_t depth, count, width;

  explicit Slabs(int64_t depth)
      : depth(depth),
        count(ceil_div(depth, kWidestSlab)),
        width(round_up(ceil_div(depth, count), 64)) {}
  int64_t first(int64_t slab) const { return slab * width; }
  int64_t size(int64_t slab) const { return std::min(width, depth - first(slab)); }
};

// Cuts rows into even blocks of whole register tiles, and gives each of `teams` as many.
struct RowBlocks {
  int64_t rows, tiles, count;

  RowBlocks(int64_t rows, int teams);
  int64_t first(int64_t block) const;
  int64_t size(int64_t block) const { return first(block + 1) - first(block); }
};

// A right operand (depth, targets), in memory that the caller owns.
struct Panels {
  int product;  // an index of ops/precision.py's PRODUCTS
  int64_t depth, targets;
  float* data = nullptr;

  int64_t size() const;
  // Packs `count` columns of `b` from `first` on, which is a multiple of kColumnRun.
  void pack(Matrix b, int64_t first, int64_t count) const;
  void pack(Matrix b) const { pack(b, 0, targets); }
};

// What a product is written to: data (rows, columns) = product + bias + start.
struct Sum {
  float* data;
  int64_t step;
  const float* bias = nullptr;   // (columns)
  const float* start = nullptr;  // laid out as `data`, and may be it
};

// A left operand of at most kBlockRows rows, in memory that the caller owns.
struct Rows {
  int product;
  float* data;
  int64_t rows = 0, depth = 0;

  static int64_t size(int64_t depth);
  Rows& pack(Matrix a);

  // The product with `count` columns of `b` from `first` on. The rows may be one `slab` of b's
  // depth.
  void times(const Panels& b, int64_t first, int64_t count, Sum sum, int64_t slab = 0) const;
  void times(const Panels& b, Sum sum) const { times(b, 0, b.targets, sum); }
};

// Hands out a thread's scratch memory in whole cache lines. Without memory, it only counts.
struct Arena {
  float* memory = nullptr;
  int64_t used = 0;

  float* take(int64_t count) {
    const int64_t at = used;
    used += round_up(count, 16);
    return memory ? memory + at : nullptr;
  }
};

// A row's step in scratch memory. The spare line spreads the rows over the cache's sets.
constexpr int64_t padded(int64_t columns) { return round_up(columns, kColumnRun) + 16; }

}  // namespace dnc::cpu
