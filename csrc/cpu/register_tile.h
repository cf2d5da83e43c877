// The sums that a packed product holds in registers: a few rows, by one or two panels.
#pragma once

#include "panel.h"
#include "products.h"

namespace dnc::cpu {

// With 32 registers, 6 rows by 4 vectors reach 97% of the peak on Ice Lake, and 8 by 2 only 85%.
constexpr int kRows = 6, kMostPanels = kRegisters / 16;

template <class Product, int kRowCount, int kPanelCount>
struct RegisterTile {
  static constexpr int kCount = kRowCount, kPanels = kPanelCount, kVectors = 2 * kPanels;
  typename Product::Sum sums[kCount][kVectors] = {};

  // Where vector v lies, if panels are `panel_step` apart.
  static int64_t place(int v, int64_t panel_step) {
    return v / 2 * panel_step + v % 2 * kLanes<float>;
  }

  // Gives every row's sums the bits of one row of each panel.
  DNC_INLINE void start_from(const float* b, int64_t panel_step) {
    DNC_UNROLL for (int v = 0; v < kVectors; ++v) {
      const auto bits = (typename Product::Sum)load(b + place(v, panel_step));
      DNC_UNROLL for (int r = 0; r < kCount; ++r) sums[r][v] = bits;
    }
  }

  // Adds a word of each row, `row_step` apart from `a` on, times one row of each panel.
  template <class Value>
  DNC_INLINE void add(const Value* a, int64_t row_step, const float* b, int64_t panel_step) {
    Words filters[kVectors];
    DNC_UNROLL for (int v = 0; v < kVectors; ++v) filters[v] =
        bits_of(load(b + place(v, panel_step)));
    DNC_UNROLL for (int r = 0; r < kCount; ++r) {
      uint32_t word;
      std::memcpy(&word, a + r * row_step, 4);
      DNC_UNROLL for (int v = 0; v < kVectors; v += 2) {
        Product::add(sums[r][v], sums[r][v + 1], broadcast(word), filters[v], filters[v + 1]);
      }
    }
  }

  DNC_INLINE Floats sum(int r, int v) const { return value_of(sums[r][v]); }
};

// Calls body(tile) with the smallest empty tile that holds these rows and channels, or the largest.
template <class Product, class Body>
DNC_INLINE void with_tile(int64_t rows, int64_t channels, Body body) {
  const auto with_rows = [&]<int kPanels>() __attribute__((always_inline)) {
    if (rows > 4) return body(RegisterTile<Product, kRows, kPanels>{});
    if (rows > 2) return body(RegisterTile<Product, 4, kPanels>{});
    body(RegisterTile<Product, 2, kPanels>{});
  };
  with_constant<kMostPanels>(channels > kPanel<float> ? 2 : 1, with_rows);
}

}  // namespace dnc::cpu
