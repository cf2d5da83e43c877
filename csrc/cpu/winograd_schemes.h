// Minimal filtering algorithms for three taps with padding 1. In one dimension a tile of outputs is
// kOutput·((kFilter·taps) ⊙ (kInput·inputs)); in two, each matrix acts on rows and on columns.
#pragma once

#include "simd.h"

namespace dnc::cpu {

template <int kRowCount, int kColumnCount>
struct Transform {
  static constexpr int kRows = kRowCount, kColumns = kColumnCount;
  float at[kRows][kColumns];

  constexpr Transform<kColumns, kRows> transposed() const {
    Transform<kColumns, kRows> result{};
    for (int i = 0; i < kRows; ++i) {
      for (int j = 0; j < kColumns; ++j) result.at[j][i] = at[i][j];
    }
    return result;
  }
};

// clang-format off
// Winograd's F(4, 3): 36 products per 4×4 tile, for the direct form's 144. At the points 0, ±2/3,
// ±3/2 and ∞ it magnifies rounding half as much as at the usual 0, ±1, ±2 and ∞.
struct FourOutputs {
  static constexpr int kHalo = 1;
  static constexpr float a = 2. / 3, b = 3. / 2, a2 = 4. / 9, b2 = 9. / 4, s = 97. / 36;
  static constexpr float a3 = 8. / 27, b3 = 27. / 8, u = -81. / 130, v = 8. / 65;
  static constexpr Transform<6, 6> kInput{{{1,  0,  -s,  0, 1, 0},
                                        {0, -b, -b2,  a, 1, 0},
                                        {0,  b, -b2, -a, 1, 0},
                                        {0, -a, -a2,  b, 1, 0},
                                        {0,  a, -a2, -b, 1, 0},
                                        {0,  1,   0, -s, 0, 1}}};
  static constexpr Transform<6, 3> kFilter{{{1,      0,      0},
                                         {u,  u * a, u * a2},
                                         {u, -u * a, u * a2},
                                         {v,  v * b, v * b2},
                                         {v, -v * b, v * b2},
                                         {0,      0,      1}}};
  static constexpr Transform<4, 6> kOutput{{{1,  1,   1,  1,   1, 0},
                                         {0,  a,  -a,  b,  -b, 0},
                                         {0, a2,  a2, b2,  b2, 0},
                                         {0, a3, -a3, b3, -b3, 1}}};
};
// clang-format on

// A whole 2×2 map, whose halo is all padding, by Karatsuba's trick: 9 products for 36.
struct WholePair {
  static constexpr int kHalo = 0;
  static constexpr Transform<3, 2> kInput{{{1, 1}, {0, 1}, {1, 0}}};
  static constexpr Transform<3, 3> kFilter{{{0, 1, 0}, {0, -1, 1}, {1, -1, 0}}};
  static constexpr Transform<2, 3> kOutput{{{1, 1, 0}, {1, 0, 1}}};
};

// A 1×1 map meets only the centre tap.
struct WholePixel {
  static constexpr int kHalo = 0;
  static constexpr Transform<1, 1> kInput{{{1}}};
  static constexpr Transform<1, 3> kFilter{{{0, 1, 0}}};
  static constexpr Transform<1, 1> kOutput{{{1}}};
};

// out = kMatrix·in. Unrolled, the zeros and ones cost nothing. FourOutputs' points come in opposite
// pairs, which share their even and odd terms.
template <auto kMatrix>
DNC_INLINE void apply(const Vec<float> (&in)[kMatrix.kColumns], Vec<float> (&out)[kMatrix.kRows]) {
  using F = FourOutputs;
  if constexpr (kMatrix.kRows == 6 && kMatrix.kColumns == 6) {  // kInput
    const Vec<float> even_a = in[4] - F::b2 * in[2], odd_a = in[3] - F::b2 * in[1];
    const Vec<float> even_b = in[4] - F::a2 * in[2], odd_b = in[3] - F::a2 * in[1];
    out[0] = in[0] + in[4] - F::s * in[2];
    out[1] = even_a + F::a * odd_a;
    out[2] = even_a - F::a * odd_a;
    out[3] = even_b + F::b * odd_b;
    out[4] = even_b - F::b * odd_b;
    out[5] = in[1] + in[5] - F::s * in[3];
  } else if constexpr (kMatrix.kRows == 4 && kMatrix.kColumns == 6) {  // kOutput
    const Vec<float> even_a = in[1] + in[2], odd_a = in[1] - in[2];
    const Vec<float> even_b = in[3] + in[4], odd_b = in[3] - in[4];
    out[0] = in[0] + even_a + even_b;
    out[1] = F::a * odd_a + F::b * odd_b;
    out[2] = F::a2 * even_a + F::b2 * even_b;
    out[3] = in[5] + F::a3 * odd_a + F::b3 * odd_b;
  } else {
    DNC_UNROLL for (int i = 0; i < kMatrix.kRows; ++i) {
      out[i] = -Vec<float>{};  // −0 + x folds to x
      DNC_UNROLL for (int j = 0; j < kMatrix.kColumns; ++j) {
        if (kMatrix.at[i][j] != 0) out[i] += kMatrix.at[i][j] * in[j];
      }
    }
  }
}

// write(i, j, ·) receives M·X·Mᵀ, where X[i][j] = read(i, j) and each entry is a vector of
// channels.
template <auto kMatrix, class Read, class Write>
DNC_INLINE void transform(Read read, Write write) {
  constexpr int kOut = kMatrix.kRows, kIn = kMatrix.kColumns;
  Vec<float> half[kOut][kIn], in[kIn], out[kOut];
  DNC_UNROLL for (int j = 0; j < kIn; ++j) {
    DNC_UNROLL for (int i = 0; i < kIn; ++i) in[i] = read(i, j);
    apply<kMatrix>(in, out);
    DNC_UNROLL for (int i = 0; i < kOut; ++i) half[i][j] = out[i];
  }
  DNC_UNROLL for (int i = 0; i < kOut; ++i) {
    apply<kMatrix>(half[i], out);
    DNC_UNROLL for (int j = 0; j < kOut; ++j) write(i, j, out[j]);
  }
}

// Calls body.operator()<Scheme>() for a map whose longer side is this. A tiny one is a single tile.
template <class Body>
void with_scheme(int64_t side, Body body) {
  if (side == 1) return body.template operator()<WholePixel>();
  if (side == 2) return body.template operator()<WholePair>();
  body.template operator()<FourOutputs>();
}

}  // namespace dnc::cpu
