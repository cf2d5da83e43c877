// The three kinds of product. An operand is a 32-bit word: one float32, or two narrow values whose
// products are added. Each kind has its instruction and, for other processors, a model of it.
#pragma once

#include <cmath>

#include "arguments.h"
#include "simd.h"

namespace dnc::cpu {

using Floats = Vec<float>;
using Words = Vec<uint32_t>;

DNC_INLINE Words bits_of(Floats value) { return (Words)value; }
DNC_INLINE Floats floats_of(Words bits) { return (Floats)bits; }

// add() does left += a · low and right += a · high. It is assembly, on copies of the sums, because
// GCC keeps the sums in memory if an intrinsic gets them, or if assembly names an array's element.
struct Float32 {
  static constexpr int kPerWord = 1;
  static constexpr bool kScaled = false;
  using Sum = Floats;

  static float unit(float) { return 1; }

  static DNC_INLINE void add(Sum& left, Sum& right, Words a, Words low, Words high) {
#if defined(DNC_AVX512) || defined(DNC_AVX2)
    Sum l = left, r = right;
    asm("vfmadd231ps %2, %1, %0" : "+v"(l) : "v"(a), "v"(low));
    asm("vfmadd231ps %2, %1, %0" : "+v"(r) : "v"(a), "v"(high));
    left = l, right = r;
#else
    left += floats_of(a) * floats_of(low);
    right += floats_of(a) * floats_of(high);
#endif
  }
};

struct BFloat16 {
  static constexpr int kPerWord = 2;
  static constexpr bool kScaled = false;
  using Sum = Floats;

  static float unit(float) { return 1; }

  static DNC_INLINE Words pair(Floats low, Floats high, Floats) {
    const auto rounded = [](Floats x) { return x == x ? bits_of(x) + 0x8000 : ~Words{}; };
    return rounded(low) >> 16 | (rounded(high) & 0xffff0000);
  }

  static DNC_INLINE void add(Sum& left, Sum& right, Words a, Words low, Words high) {
#if defined(DNC_AVX512) && defined(__AVX512BF16__)
    Sum l = left, r = right;
    asm("vdpbf16ps %2, %1, %0" : "+v"(l) : "v"(a), "v"(low));
    asm("vdpbf16ps %2, %1, %0" : "+v"(r) : "v"(a), "v"(high));
    left = l, right = r;
#else
    const auto odd = [](Words x) { return floats_of(x & 0xffff0000); };
    const auto even = [](Words x) { return floats_of(x << 16); };
    left = left + odd(a) * odd(low) + even(a) * even(low);
    right = right + odd(a) * odd(high) + even(a) * even(high);
#endif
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

  static DNC_INLINE void add(Sum& left, Sum& right, Words a, Words low, Words high) {
    Sum l = left, r = right;
#if defined(DNC_AVX512) && defined(__AVX512VNNI__)
    asm("vpdpwssd %2, %1, %0" : "+v"(l) : "v"(a), "v"(low));
    asm("vpdpwssd %2, %1, %0" : "+v"(r) : "v"(a), "v"(high));
#elif defined(DNC_AVX512) || defined(DNC_AVX2)
    Words product;
    asm("vpmaddwd %4, %2, %3\n\tvpmaddwd %5, %2, %2\n\tvpaddd %3, %0, %0\n\tvpaddd %2, %1, %1"
        : "+v"(l), "+v"(r), "+&v"(a), "=&v"(product)
        : "v"(low), "v"(high));
#else
    const auto odd = [](Words x) { return (Sum)x >> 16; };
    const auto even = [](Words x) { return (Sum)(x << 16) >> 16; };
    l += odd(a) * odd(low) + even(a) * even(low);
    r += odd(a) * odd(high) + even(a) * even(high);
#endif
    left = l, right = r;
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
