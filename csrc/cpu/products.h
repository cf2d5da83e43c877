// The kinds of product. An operand is a 32-bit word: one float32, or several narrow values whose
// products are added. Each kind has its instruction and, for other processors, a model of it.
//
// A scaled kind has a unit for each row and column: grow() gathers their size, join() merges two
// sizes, and unit() says what one integer step stands for. field() rounds a value into its bits.
#pragma once

#include <cmath>

#include "arguments.h"
#include "simd.h"

namespace dnc::cpu {

using Floats = Vec<float>;
using Words = Vec<uint32_t>;

DNC_INLINE Words bits_of(Floats value) { return (Words)value; }
DNC_INLINE Floats floats_of(Words bits) { return (Floats)bits; }

constexpr float kRound = 3 << 22;  // adding it leaves the nearest integer in the lowest bits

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
#if defined(DNC_AVX512) && defined(__AVX512BF16__)
  static constexpr bool kNative = true;
#else
  static constexpr bool kNative = false;
#endif
  using Sum = Floats;

  static float unit(float) { return 1; }

  static DNC_INLINE Words field(int index, Floats x, Floats) {
    const Words rounded = x == x ? bits_of(x) + 0x8000 : ~Words{};
    return index ? rounded & 0xffff0000 : rounded >> 16;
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

// The scaled kinds: a word holds kCount signed integers.
template <int kCount>
struct Integers {
  static constexpr int kPerWord = kCount, kBits = 32 / kCount;
  static constexpr bool kScaled = true;
  using Sum = Vec<int32_t>;

  static DNC_INLINE Words field(int index, Floats x, Floats factor) {
    return (bits_of(x * factor + kRound) & ((1u << kBits) - 1)) << kBits * index;
  }
};

// Each row and each column is scaled to the Euclidean length kLength. Then every value fits 16
// bits and, by Cauchy–Schwarz, every sum fits 32, however long the rows are.
struct Int16 : Integers<2> {
  static constexpr float kLength = 32700;

  static DNC_INLINE Floats grow(Floats squares, Floats x) { return squares + x * x; }
  static DNC_INLINE auto join(auto a, auto b) { return a + b; }

  // The floor covers values whose squares underflow.
  static DNC_INLINE float unit(float squares) {
    return std::sqrt(squares + 1e-36f) * (1 / kLength);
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

// Each row and each column is scaled to the largest value 127. That errs by a few percent, so it
// serves a gradient that is an estimate anyway, or layers that were found to bear it. The
// instruction takes rows as unsigned, so they are raised by kLift, and each column holds what takes
// that out again.
struct Int8 : Integers<4> {
  static constexpr int kLift = 128;

  static DNC_INLINE Floats grow(Floats most, Floats x) {
    return join(most, floats_of(bits_of(x) & 0x7fffffff));
  }
  template <class Vector>
  static DNC_INLINE Vector join(Vector a, Vector b) {
    using Bits = decltype(a < b);  // compared as integers, NaN is the largest
    return (Vector)((Bits)a < (Bits)b ? (Bits)b : (Bits)a);
  }
  static DNC_INLINE float unit(float most) { return (most + 1e-30f) * (1.f / 127); }

  static DNC_INLINE void add(Sum& left, Sum& right, Words a, Words low, Words high) {
    Sum l = left, r = right;
#if defined(DNC_AVX512) && defined(__AVX512VNNI__)
    asm("vpdpbusd %2, %1, %0" : "+v"(l) : "v"(a), "v"(low));
    asm("vpdpbusd %2, %1, %0" : "+v"(r) : "v"(a), "v"(high));
#elif defined(DNC_AVX512) || defined(DNC_AVX2)
    typedef int16_t Halves __attribute__((vector_size(kVectorBytes)));
    const auto odd = [](Words x) { return (Words)((Halves)x >> 8); };
    Int16::add(l, r, a & 0x00ff00ff, odd(low << 8), odd(high << 8));
    Int16::add(l, r, a >> 8 & 0x00ff00ff, odd(low), odd(high));
#else
    _Pragma("GCC unroll 1") for (int i = 0; i < 4; ++i, a <<= 8, low <<= 8, high <<= 8) {
      l += (Sum)(a >> 24) * ((Sum)low >> 24), r += (Sum)(a >> 24) * ((Sum)high >> 24);
    }
#endif
    left = l, right = r;
  }
};

// Without VNNI, bytes are faster than Int16 only if their sums stay in 16 bits. A word then has two
// sums, each for the half of the depth that lies in one pair of its bytes. The longer half of each
// row and column is scaled to kLength, and rounding 256 values adds at most 8 to that. So by
// Cauchy–Schwarz every sum fits. The lift wraps around, and cancels exactly.
// This errs three times as much as Int8, and serves only gradients that are estimates anyway.
struct SmallInt8 : Integers<4> {
  static constexpr int kLift = 128;
  static constexpr float kLength = 173;
  using Sum = Vec<uint16_t>;

  static DNC_INLINE Floats grow(Floats squares, Floats x) { return Int16::grow(squares, x); }
  static DNC_INLINE float unit(float squares) {
    return Int16::unit(squares) * (Int16::kLength / kLength);
  }

  static DNC_INLINE Words field(int index, Floats x, Floats factor) {
    return Integers::field(index, at_most(at_least(x * factor, -127), 127), broadcast(1.f));
  }

  static DNC_INLINE void add(Sum& left, Sum& right, Words a, Words low, Words high) {
    Sum l = left, r = right;
#if defined(DNC_AVX512) || defined(DNC_AVX2)
    Words product;
    asm("vpmaddubsw %4, %2, %3\n\tvpmaddubsw %5, %2, %2\n\tvpaddw %3, %0, %0\n\tvpaddw %2, %1, %1"
        : "+v"(l), "+v"(r), "+&v"(a), "=&v"(product)
        : "v"(low), "v"(high));
#else
    const auto odd = [](Sum x) { return (Sum)((Vec<int16_t>)x >> 8); };
    const Sum first = (Sum)a & 0xff, second = (Sum)a >> 8;
    l += first * odd((Sum)low << 8) + second * odd((Sum)low);
    r += first * odd((Sum)high << 8) + second * odd((Sum)high);
#endif
    left = l, right = r;
  }
};

// A word's sum, as a float.
template <class Sum>
DNC_INLINE Floats value_of(Sum sum) {
  if constexpr (sizeof(sum[0]) == 2) {
    return value_of(((Vec<int32_t>)((Words)sum << 16) >> 16) + ((Vec<int32_t>)sum >> 16));
  } else {
    return __builtin_convertvector(sum, Floats);
  }
}

template <class Product>
constexpr bool kInHalves = std::is_same_v<Product, SmallInt8>;

template <class Product>
constexpr bool kLifted = requires { Product::kLift; };

// The word of value(0), value(1) and so on.
template <class Product, class Value>
DNC_INLINE Floats word_of(Value value, Floats factor) {
  if constexpr (Product::kPerWord == 1) {
    return value(0);
  } else {
    Words word = {};
    DNC_UNROLL for (int i = 0; i < Product::kPerWord; ++i) {
      word |= Product::field(i, value(i), factor);
    }
    return floats_of(word);
  }
}

// Calls body.operator()<Product>() for the kind at this index.
template <class... Products>
void with_one_of(int64_t index, auto body) {
  require(0 <= index && index < int64_t{sizeof...(Products)}, "unknown product");
  ((index-- == 0 ? body.template operator()<Products>() : void()), ...);
}

// For the index of a name in ops/precision.py's PRODUCTS.
void with_any_product(int64_t index, auto body) {
  with_one_of<Float32, BFloat16, Int16, Int8>(index, body);
}

// The same for a kernel that has no 8-bit form.
void with_product(int64_t index, auto body) { with_one_of<Float32, BFloat16, Int16>(index, body); }

}  // namespace dnc::cpu
