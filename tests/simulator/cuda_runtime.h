// The part of CUDA C++ that our kernels use, on the host.
#pragma once

#include <math.h>

#include <bit>
#include <cstring>
#include <type_traits>

#include "simulator.h"

#define __global__
#define __device__
#define __host__
#define __forceinline__ inline
#define __grid_constant__
#define __launch_bounds__(...)
#define __align__(bytes) alignas(bytes)

#define SIM_VECTORS(name, T)                                 \
  struct alignas(2 * sizeof(T)) name##2 { T x, y; };         \
  struct alignas(4 * sizeof(T)) name##4 { T x, y, z, w; };   \
  inline name##2 make_##name##2(T x, T y) { return {x, y}; } \
  inline name##4 make_##name##4(T x, T y, T z, T w) { return {x, y, z, w}; }
SIM_VECTORS(float, float)
SIM_VECTORS(int, int)
SIM_VECTORS(uint, unsigned)
SIM_VECTORS(uchar, unsigned char)

// The runtime. Errors are thrown where they happen, so every call returns success.

enum cudaError_t { cudaSuccess };
enum cudaFuncAttribute { cudaFuncAttributeMaxDynamicSharedMemorySize };
enum cudaDeviceAttr {
  cudaDevAttrMultiProcessorCount,
  cudaDevAttrMaxSharedMemoryPerBlockOptin,
  cudaDevAttrComputeCapabilityMajor
};
using cudaStream_t = struct Stream*;

enum cudaLaunchAttributeID { cudaLaunchAttributeProgrammaticStreamSerialization };
struct cudaLaunchAttribute {
  cudaLaunchAttributeID id;
  struct {
    int programmaticStreamSerializationAllowed;
  } val;
};

struct cudaLaunchConfig_t {
  dim3 gridDim, blockDim;
  size_t dynamicSmemBytes;
  cudaStream_t stream;
  cudaLaunchAttribute* attrs;
  unsigned numAttrs;
};

inline cudaError_t cudaGetLastError() { return cudaSuccess; }
inline const char* cudaGetErrorString(cudaError_t) { return "no error"; }
inline cudaError_t cudaSetDevice(int) { return cudaSuccess; }

inline cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int) {
  const sim::Card& card = sim::card;
  const int values[] = {card.multiprocessors, card.shared_bytes, card.capability / 10};
  *value = values[attribute];
  return cudaSuccess;
}

template <class Kernel>
cudaError_t cudaFuncSetAttribute(Kernel* kernel, cudaFuncAttribute, int bytes) {
  sim::allow_shared_bytes(reinterpret_cast<const void*>(kernel), bytes);
  return cudaSuccess;
}

template <class... Expected, class... Params>
cudaError_t cudaLaunchKernelEx(const cudaLaunchConfig_t* config, void (*kernel)(Expected...),
                               const Params&... params) {
  static_assert((sizeof(Expected) + ... + 0) <= 4096, "a kernel's parameters stop at 4 KB");
  static_assert((std::is_trivially_copyable_v<Expected> && ...));
  auto call = [&] { kernel(params...); };
  const auto body = [](void* closure) { (*static_cast<decltype(call)*>(closure))(); };
  sim::run(reinterpret_cast<const void*>(kernel), config->gridDim, config->blockDim,
           config->dynamicSmemBytes, config->numAttrs > 0, body, &call);
  return cudaSuccess;
}

// Barriers, shuffles and votes.

inline void __syncthreads() { sim::barrier(0, 0); }
inline int __syncthreads_count(int predicate) { return sim::barrier(0, 0, predicate); }
inline int __syncthreads_or(int predicate) { return sim::barrier(0, 0, predicate) > 0; }
inline int __syncthreads_and(int predicate) { return sim::barrier(0, 0, !predicate) == 0; }

namespace sim {

inline int lane() { return thread % 32; }

inline void expect_full_warp(unsigned mask) {
  expect(mask == 0xffffffff, "only the full warp's mask is simulated");
}

template <class T>
T shuffle(unsigned mask, T value, int source) {
  struct Operands {
    T value, result;
    int source;
  } mine = {value, value, source};
  expect_full_warp(mask);
  warp_collective(&mine, [](void* const* lanes) {
    for (int i = 0; i < 32; ++i) {
      auto* to = static_cast<Operands*>(lanes[i]);
      if (!to) continue;
      expect(lanes[to->source], "a shuffle from a lane that has exited");
      to->result = static_cast<Operands*>(lanes[to->source])->value;
    }
  });
  return mine.result;
}

}  // namespace sim

template <class T>
T __shfl_sync(unsigned mask, T value, int source, int width = 32) {
  return sim::shuffle(mask, value, (sim::lane() & -width) | (source & (width - 1)));
}
template <class T>
T __shfl_xor_sync(unsigned mask, T value, int flip, int width = 32) {
  const int lane = sim::lane(), source = lane ^ flip;
  return sim::shuffle(mask, value, source <= (lane | (width - 1)) ? source : lane);
}
template <class T>
T __shfl_down_sync(unsigned mask, T value, int delta, int width = 32) {
  const int lane = sim::lane();
  return sim::shuffle(mask, value, lane % width + delta < width ? lane + delta : lane);
}
template <class T>
T __shfl_up_sync(unsigned mask, T value, int delta, int width = 32) {
  const int lane = sim::lane();
  return sim::shuffle(mask, value, lane % width >= delta ? lane - delta : lane);
}

inline void __syncwarp(unsigned mask = 0xffffffff) {
  sim::expect_full_warp(mask);
  sim::warp_collective(&mask, [](void* const*) {});
}

inline unsigned __ballot_sync(unsigned mask, int predicate) {
  unsigned mine = predicate != 0;
  sim::expect_full_warp(mask);
  sim::warp_collective(&mine, [](void* const* lanes) {
    unsigned ballot = 0;
    for (int i = 0; i < 32; ++i) ballot |= lanes[i] ? *static_cast<unsigned*>(lanes[i]) << i : 0;
    for (int i = 0; i < 32; ++i) {
      if (lanes[i]) *static_cast<unsigned*>(lanes[i]) = ballot;
    }
  });
  return mine;
}
inline int __any_sync(unsigned mask, int predicate) { return __ballot_sync(mask, predicate) != 0; }
inline int __all_sync(unsigned mask, int predicate) { return !__ballot_sync(mask, !predicate); }

// Arithmetic. Only one fiber runs at a time, so every operation is atomic.

template <class A, class B>
constexpr std::common_type_t<A, B> min(A a, B b) {
  return b < a || a != a ? b : a;
}
template <class A, class B>
constexpr std::common_type_t<A, B> max(A a, B b) {
  return b > a || a != a ? b : a;
}

#define SIM_ATOMIC(name, result)                      \
  template <class T>                                  \
  T name(T* address, std::type_identity_t<T> value) { \
    const T old = *address;                           \
    *address = result;                                \
    return old;                                       \
  }
SIM_ATOMIC(atomicAdd, old + value)
SIM_ATOMIC(atomicMax, max(old, value))
SIM_ATOMIC(atomicMin, min(old, value))
inline void __threadfence() {}
inline void __trap() { sim::fail("trap"); }

template <class T>
T __ldg(const T* address) {
  return *address;
}

#define __expf expf  // glibc keeps these two names for itself
#define __logf logf
inline float rsqrtf(float x) { return 1 / sqrtf(x); }
inline double rsqrt(double x) { return 1 / sqrt(x); }
inline float __fdividef(float a, float b) { return a / b; }
inline float __saturatef(float x) { return fminf(fmaxf(x, 0), 1); }
inline int __popc(unsigned x) { return std::popcount(x); }
inline int __ffs(int x) { return __builtin_ffs(x); }
inline unsigned __umulhi(unsigned a, unsigned b) { return uint64_t{a} * b >> 32; }
inline unsigned __float_as_uint(float x) { return std::bit_cast<unsigned>(x); }
inline int __float_as_int(float x) { return std::bit_cast<int>(x); }
inline float __uint_as_float(unsigned x) { return std::bit_cast<float>(x); }
inline float __int_as_float(int x) { return std::bit_cast<float>(x); }
