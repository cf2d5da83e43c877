// One vector type for every instruction set. The compiler's vector extensions turn it into
// AVX-512, AVX2, or (the portable form) whatever 128-bit unit the machine has.
#pragma once

#include <algorithm>
#include <cstdint>
#include <cstring>

// Tests set DNC_VECTOR_BYTES to run one instruction set's tiling on another's hardware.
#ifndef DNC_VECTOR_BYTES
#if defined(__AVX512F__)
#define DNC_VECTOR_BYTES 64
#elif defined(__AVX2__)
#define DNC_VECTOR_BYTES 32
#else
#define DNC_VECTOR_BYTES 16
#endif
#endif

#if defined(__AVX2__) && DNC_VECTOR_BYTES == 32
#define DNC_AVX2
#elif defined(__AVX512BW__) && DNC_VECTOR_BYTES == 64
#define DNC_AVX512
#endif

#define DNC_ALWAYS __attribute__((always_inline))
#define DNC_INLINE inline DNC_ALWAYS
#define DNC_UNROLL _Pragma("GCC unroll 64")

namespace dnc::cpu {

constexpr int kVectorBytes = DNC_VECTOR_BYTES;
constexpr int kRegisters = kVectorBytes == 64 ? 32 : 16;

template <class T>
struct VectorOf {
  typedef T Aligned __attribute__((vector_size(kVectorBytes)));
  typedef T Unaligned __attribute__((vector_size(kVectorBytes), aligned(sizeof(T))));
};

template <class T>
using Vec = typename VectorOf<T>::Aligned;

template <class T>
constexpr int kLanes = kVectorBytes / sizeof(T);

constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
constexpr int64_t round_up(int64_t a, int64_t b) { return ceil_div(a, b) * b; }

template <class T>
DNC_INLINE Vec<T> broadcast(T value) {
  return value - Vec<T>{};  // x − 0 folds away; x + 0 does not, because of −0
}

template <class T>
DNC_INLINE Vec<T> load(const T* from) {
  return *reinterpret_cast<const typename VectorOf<T>::Unaligned*>(from);
}

template <class T>
DNC_INLINE void store(T* to, Vec<T> value) {
  *reinterpret_cast<typename VectorOf<T>::Unaligned*>(to) = value;
}

// The first `count` lanes; the others read as zero. `count` may be negative or past the width.
template <class T>
DNC_INLINE Vec<T> load(const T* from, int64_t count) {
  if (__builtin_expect(count >= kLanes<T>, 1)) return load(from);
  T lanes[kLanes<T>] = {};
  if (count > 0) std::memcpy(lanes, from, count * sizeof(T));
  return load(lanes);
}

template <class T>
DNC_INLINE void store(T* to, Vec<T> value, int64_t count) {
  if (__builtin_expect(count >= kLanes<T>, 1)) return store(to, value);
  T lanes[kLanes<T>];
  store(lanes, value);
  if (count > 0) std::memcpy(to, lanes, count * sizeof(T));
}

// Each lane's larger value, or `bound`'s where one is NaN. GCC would compare and blend.
DNC_INLINE Vec<float> larger(Vec<float> value, Vec<float> bound) {
#if defined(DNC_AVX512) || defined(DNC_AVX2)
  asm("vmaxps %2, %1, %0" : "=v"(value) : "v"(value), "vm"(bound));
  return value;
#else
  return value > bound ? value : bound;
#endif
}

DNC_INLINE Vec<float> at_least(Vec<float> value, float bound) {
  return larger(value, broadcast(bound));
}

DNC_INLINE Vec<float> at_most(Vec<float> value, float bound) { return -at_least(-value, -bound); }

// A store that passes the caches by, and so need not read the line first. `to` is aligned.
DNC_INLINE void stream(float* to, Vec<float> value) {
#if defined(DNC_AVX512) || defined(DNC_AVX2)
  asm("vmovntps %1, %0" : "=m"(*reinterpret_cast<Vec<float>*>(to)) : "v"(value));
#else
  store(to, value);
#endif
}

// Makes this thread's streamed stores visible to the others.
DNC_INLINE void finish_streaming() {
#if defined(DNC_AVX512) || defined(DNC_AVX2)
  asm volatile("sfence" ::: "memory");
#endif
}

// Joins the upper half to the lower until one lane is left.
template <class T, int kBytes = kVectorBytes, class Vector, class Join>
DNC_INLINE T join_lanes(Vector value, Join join) {
  if constexpr (kBytes == sizeof(T)) {
    return value[0];
  } else {
    typedef T Half __attribute__((vector_size(kBytes / 2)));
    Half halves[2];
    std::memcpy(halves, &value, kBytes);
    return join_lanes<T, kBytes / 2>(join(halves[0], halves[1]), join);
  }
}

template <class T>
DNC_INLINE T sum_lanes(Vec<T> value) {
  return join_lanes<T>(value, [](auto a, auto b) { return a + b; });
}

// Calls body(first channel, count) for each vector of a row. Whole vectors get a constant count.
template <class T, class Body>
DNC_INLINE void for_vectors(int channels, Body body) {
  int c = 0;
  for (; c + kLanes<T> <= channels; c += kLanes<T>) body(c, kLanes<T>);
  if (c < channels) body(c, channels - c);
}
#define DNC_VECTOR_BODY(c, count) [&](int c, int count) __attribute__((always_inline))

}  // namespace dnc::cpu
