// What every CUDA kernel needs: a checked launch, shared memory, dtypes and reductions.
//
// The tests also compile these sources for the host (tests/simulator), so kernels keep to what the
// simulator offers:
// - threadIdx, blockIdx, blockDim, gridDim, __launch_bounds__, and launch() instead of <<< >>>;
// - dynamic shared memory, through shared_memory<T>(). There is no static __shared__: use a struct;
// - __syncthreads and its _or, _and and _count; __syncwarp, __shfl*_sync, __ballot_sync, __any_sync
//   and __all_sync, always with kFullWarp; atomicAdd, atomicMax, atomicMin and __threadfence;
// - <cmath>, min, max, rsqrtf, __expf, __logf, __fdividef, __saturatef, __ldg, __popc, __ffs, the
//   bit casts, and float2, float4, int2, int4, uint2, uint4 and uchar4;
// - half and bfloat16 as storage: to_float() and from_float<T>(), with arithmetic in float;
// - the PTX of instructions.cuh and hopper.cuh, the only files that hold any.
// Blocks run one after another, so none may wait for another.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_runtime.h>

#include "arguments.h"
#include "cuda/instructions.cuh"

namespace dnc {

using half = __half;
using bfloat16 = __nv_bfloat16;

template <>
constexpr DType dtype_of<half>() {
  return DType::kFloat16;
}
template <>
constexpr DType dtype_of<bfloat16>() {
  return DType::kBFloat16;
}

constexpr int kWarp = 32;
constexpr unsigned kFullWarp = 0xffffffff;

template <class A, class B>
__host__ __device__ constexpr auto ceil_div(A a, B b) {
  return (a + b - 1) / b;
}

// Raises RuntimeError in Python.
inline void check(cudaError_t status) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // or the next call would report it again
  throw std::runtime_error(std::string("CUDA: ") + cudaGetErrorString(status));
}

inline int device_attribute(const Arguments& args, cudaDeviceAttr attribute) {
  int value = 0;
  check(cudaDeviceGetAttribute(&value, attribute, args.device));
  return value;
}
inline int multiprocessors(const Arguments& args) {
  return device_attribute(args, cudaDevAttrMultiProcessorCount);
}
// The most that one block can have: 64 KB on a 7.5 card, and 99 KB or more on later ones.
inline size_t max_shared_bytes(const Arguments& args) {
  return device_attribute(args, cudaDevAttrMaxSharedMemoryPerBlockOptin);
}

// A grid, in 64 bits so that a size past CUDA's limits is refused instead of wrapping.
struct Grid {
  int64_t x, y, z;
  Grid(int64_t x, int64_t y = 1, int64_t z = 1) : x(x), y(y), z(z) {}
  Grid(dim3 grid) : Grid(grid.x, grid.y, grid.z) {}
};

// kEarly hides a launch behind the kernel before it: see ptx::let_next_kernel_start.
enum class Start { kInOrder, kEarly };

// Runs kernel(params...) on the caller's device and stream. An empty grid launches nothing.
template <Start kStart = Start::kInOrder, class... Expected, class... Params>
void launch(void (*kernel)(Expected...), Grid grid, dim3 block, size_t shared_bytes,
            const Arguments& args, const Params&... params) {
  if (grid.x == 0 || grid.y == 0 || grid.z == 0) return;
  require(grid.x <= INT32_MAX && grid.y <= 65535 && grid.z <= 65535,
          "the input is too large for one CUDA launch");
  check(cudaSetDevice(args.device));
  if (shared_bytes > 48 * 1024) {
    // Always the card's limit, so that two host threads cannot lower it under each other.
    const size_t limit = max_shared_bytes(args);
    require(shared_bytes <= limit, "the kernel needs more shared memory than this GPU has");
    check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, int(limit)));
  }
  cudaLaunchConfig_t config = {};
  config.gridDim = dim3(unsigned(grid.x), unsigned(grid.y), unsigned(grid.z));
  config.blockDim = block;
  config.dynamicSmemBytes = shared_bytes;
  config.stream = static_cast<cudaStream_t>(args.stream);
  cudaLaunchAttribute early = {.id = cudaLaunchAttributeProgrammaticStreamSerialization};
  early.val.programmaticStreamSerializationAllowed = 1;
  config.attrs = &early;
  config.numAttrs =
      kStart == Start::kEarly && device_attribute(args, cudaDevAttrComputeCapabilityMajor) >= 9;
  check(cudaLaunchKernelEx(&config, kernel, params...));
}

// dispatch_float(x.dtype, [&]<class T>() { ... }) runs the body with T = float, half or bfloat16.
template <class Body>
void dispatch_float(DType dtype, Body&& body) {
  if (dtype == DType::kFloat16) return body.template operator()<half>();
  if (dtype == DType::kBFloat16) return body.template operator()<bfloat16>();
  require(dtype == DType::kFloat32, "this CUDA kernel takes float32, float16 or bfloat16");
  body.template operator()<float>();
}

// The block's dynamic shared memory, aligned to 16 bytes and not cleared.
template <class T>
__device__ __forceinline__ T* shared_memory() {
  return reinterpret_cast<T*>(ptx::dynamic_shared());
}

__device__ __forceinline__ float to_float(float value) { return value; }
__device__ __forceinline__ float to_float(half value) { return __half2float(value); }
__device__ __forceinline__ float to_float(bfloat16 value) { return __bfloat162float(value); }

template <class T>
__device__ __forceinline__ T from_float(float value) {
  if constexpr (std::is_same_v<T, half>) {
    return __float2half_rn(value);
  } else if constexpr (std::is_same_v<T, bfloat16>) {
    return __float2bfloat16_rn(value);
  } else {
    return value;
  }
}

// N values that move in one load or store, from an address aligned to their size.
template <class T, int N>
struct alignas(sizeof(T) * N) Vector {
  T values[N];
  __device__ __forceinline__ T& operator[](int i) { return values[i]; }
  __device__ __forceinline__ const T& operator[](int i) const { return values[i]; }
};

// Every lane calls these, and every lane gets the result. The order of operations is fixed.
template <class T, class Combine>
__device__ __forceinline__ T warp_reduce(T value, Combine combine) {
#pragma unroll
  for (int distance = kWarp / 2; distance > 0; distance /= 2) {
    value = combine(value, __shfl_xor_sync(kFullWarp, value, distance));
  }
  return value;
}
template <class T>
__device__ __forceinline__ T warp_sum(T value) {
  return warp_reduce(value, [](T a, T b) { return a + b; });
}
template <class T>
__device__ __forceinline__ T warp_max(T value) {
  return warp_reduce(value, [](T a, T b) { return a > b ? a : b; });
}

// The same over a one-dimensional block of whole warps. `scratch` is shared memory for one value
// per warp, and is free again on return.
template <class T, class Combine>
__device__ __forceinline__ T block_reduce(T value, T* scratch, Combine combine) {
  value = warp_reduce(value, combine);
  if (threadIdx.x % kWarp == 0) scratch[threadIdx.x / kWarp] = value;
  __syncthreads();
  value = scratch[0];
  for (unsigned warp = 1; warp < blockDim.x / kWarp; ++warp) value = combine(value, scratch[warp]);
  __syncthreads();
  return value;
}
template <class T>
__device__ __forceinline__ T block_sum(T value, T* scratch) {
  return block_reduce(value, scratch, [](T a, T b) { return a + b; });
}
template <class T>
__device__ __forceinline__ T block_max(T value, T* scratch) {
  return block_reduce(value, scratch, [](T a, T b) { return a > b ? a : b; });
}

}  // namespace dnc
