// The three kinds of product. An operand is a 32-bit word: one float32, or two narrow values whose
// products are added. Each kind has its instruction and, for other processors, a model of it.
#pragma once

#include <cmath>

#include "arguments.h"
#include "simd.h"

#if defined(__AVX2__) && DNC_VECTOR_BYTES == 32
#define DNC_AVX2
#elif defined(__AVX512BW__) && DNC_VECTOR_BYTES == 64
#define DNC_AVX512
#endif

namespace dnc::cpu {

using Floats = Vec<float>;
using Words = Vec<uint32_t>;

DNC_INLINE Words bits_of(Floats value) { return (Words)value; }
DNC_INLINE Floats floats_of(Words bits) { return (Floats)bits; }

// add() does sums[v] += a · b[v]. It is assembly because GCC spills the sums of the intrinsics.
struct Float32 {
  static constexpr int kPerWord = 1;
  static constexpr bool kScaled = false;
  using Sum = Floats;

  static DNC_INLINE void add(Sum (&sums)[2], Words a, const Words (&b)[2]) {
    sums[0] += floats_of(a) * floats_of(b[0]);
    sums[1] += floats_of(a) * floats_of(b[1]);
  }
};

struct BFloat16 {
  static constexpr int kPerWord = 2;
  static constexpr bool kScaled = false;
  using Sum = Floats;

  static DNC_INLINE Words pair(Floats low, Floats high, Floats) {
    const auto rounded = [](Floats x) { return x == x ? bits_of(x) + 0x8000 : ~Words{}; };
    return rounded(low) >> 16 | (rounded(high) & 0xffff0000);
  }

  static DNC_INLINE void add(Sum (&sums)[2], Words a, const Words (&b)[2]) {
    DNC_UNROLL for (int v = 0; v < 2; ++v) {
#if defined(DNC_AVX512) && defined(__AVX512BF16__)
      asm("vdpbf16ps %2, %1, %0" : "+v"(sums[v]) : "v"(a), "v"(b[v]));
#else
      sums[v] += floats_of(a & 0xffff0000) * floats_of(b[v] & 0xffff0000);
      sums[v] += floats_of(a << 16) * floats_of(b[v] << 16);
#endif
    }
  }
};

// Each row and each column is scaled to the Euclidean length kLength. Then every value fits 16
// bits and, by Cauchy–Schwarz, every sum fits 32, however long the rows are.
struct Int16 {
  static constexpr int kPerWord = 2;
  static constexpr bool kScaled = true;
  static constexpr float kLength = 32700;
  using Sum = Vec<int32_t>;

  // What one integer step stands for. The floor covers values whose squares underflow.
  static DNC_INLINE float unit(float squares) {
    return std::sqrt(squares + 1e-36f) * (1 / kLength);
  }

  static DNC_INLINE Words pair(Floats low, Floats high, Floats factor) {
    constexpr float kRound = 3 << 22;  // adding it leaves the nearest integer in the lowest bits
    return (bits_of(low * factor + kRound) & 0xffff) | bits_of(high * factor + kRound) << 16;
  }

  static DNC_INLINE void add(Sum (&sums)[2], Words a, const Words (&b)[2]) {
#if defined(DNC_AVX512) && defined(__AVX512VNNI__)
    asm("vpdpwssd %2, %1, %0" : "+v"(sums[0]) : "v"(a), "v"(b[0]));
    asm("vpdpwssd %2, %1, %0" : "+v"(sums[1]) : "v"(a), "v"(b[1]));
#elif defined(DNC_AVX512) || defined(DNC_AVX2)
    Words product;
    asm("vpmaddwd %4, %2, %3\n\tvpmaddwd %5, %2, %2\n\tvpaddd %3, %0, %0\n\tvpaddd %2, %1, %1"
        : "+v"(sums[0]), "+v"(sums[1]), "+&v"(a), "=&v"(product)
        : "v"(b[0]), "v"(b[1]));
#else
    const auto low = [](Words x) { return (Sum)(x << 16) >> 16; };
    const auto high = [](Words x) { return (Sum)x >> 16; };
    DNC_UNROLL for (int v = 0; v < 2; ++v) sums[v] += low(a) * low(b[v]) + high(a) * high(b[v]);
#endif
  }
};

// Calls body.operator()<Product>() for the index of a name in ops/packed/'s PRODUCTS.
template <class Body>
void with_product(int64_t index, Body body) {
  if (index == 0) return body.template operator()<Float32>();
  if (index == 1) return body.template operator()<BFloat16>();
  require(index == 2, "unknown product");
  body.template operator()<Int16>();
}

}  // namespace dnc::cpu
