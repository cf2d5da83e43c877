// Thin wrappers for the PTX that only sm_90a has. The simulator models each of them.
#pragma once

#include <cuda.h>

#include "cuda/instructions.cuh"

namespace dnc::ptx {

// Kernels use the rest of this file under `if constexpr (kHopper)`, so other targets compile none.
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
constexpr bool kHopper = true;
#else
constexpr bool kHopper = false;
#endif

// An mbarrier ends a phase when `count` arrivals and all the bytes they announced have come.
__device__ __forceinline__ void barrier_init(uint64_t* barrier, int count) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(shared_address(barrier)), "r"(count)
               : "memory");
}

__device__ __forceinline__ void barrier_arrive(uint64_t* barrier, int count = 1) {
  asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0], %1;" ::"r"(shared_address(barrier)),
               "r"(count)
               : "memory");
}

__device__ __forceinline__ void barrier_arrive_expecting(uint64_t* barrier, int bytes) {
  asm volatile(
      "mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(shared_address(barrier)),
      "r"(bytes)
      : "memory");
}

// Waits for the end of the phase of this parity. On a new barrier, parity 1 has already ended.
__device__ __forceinline__ void barrier_wait(uint64_t* barrier, int parity) {
  asm volatile(
      "{\n.reg .pred done;\n"
      "again: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;\n"
      "@!done bra again;\n}" ::"r"(shared_address(barrier)),
      "r"(parity)
      : "memory");
}

// Makes this thread's writes to shared memory visible to TMA and wgmma.
__device__ __forceinline__ void fence_async_proxy() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

// Both copies report their bytes to `barrier`.
__device__ __forceinline__ void copy_bulk(void* to, const void* from, int bytes,
                                          uint64_t* barrier) {
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::
          "r"(shared_address(to)),
      "l"(__cvta_generic_to_global(from)), "r"(bytes), "r"(shared_address(barrier))
      : "memory");
}

__device__ __forceinline__ void copy_box(void* to, const CUtensorMap* map, int4 corner,
                                         uint64_t* barrier) {
  asm volatile(
      "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes "
      "[%0], [%1, {%2, %3, %4, %5}], [%6];" ::"r"(shared_address(to)),
      "l"(map), "r"(corner.x), "r"(corner.y), "r"(corner.z), "r"(corner.w),
      "r"(shared_address(barrier))
      : "memory");
}

// A whole warpgroup gives registers up, or waits to get them.
template <int kCount>
__device__ __forceinline__ void shrink_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kCount));
}
template <int kCount>
__device__ __forceinline__ void grow_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kCount));
}

// A batch of products is: wgmma_fence, wgmma…, wgmma_commit. Once wgmma_wait has left only later
// batches pending, its operands are free, and wgmma_collect hands its sums to ordinary code.
__device__ __forceinline__ void wgmma_fence() {
  asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
}
__device__ __forceinline__ void wgmma_commit() {
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}
template <int kPending>
__device__ __forceinline__ void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
}
template <int N>
__device__ __forceinline__ void wgmma_collect(float (&d)[N]) {
#pragma unroll
  for (int i = 0; i < N; ++i) asm volatile("" : "+f"(d[i])::"memory");
}

// clang-format off
#define DNC_NAMES_32 \
  "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15" \
  ", %16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31"
#define DNC_NAMES_56 DNC_NAMES_32 \
  ", %32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47" \
  ", %48, %49, %50, %51, %52, %53, %54, %55"
#define DNC_NAMES_96 DNC_NAMES_56 \
  ", %56, %57, %58, %59, %60, %61, %62, %63, %64, %65, %66, %67, %68, %69, %70, %71" \
  ", %72, %73, %74, %75, %76, %77, %78, %79, %80, %81, %82, %83, %84, %85, %86, %87" \
  ", %88, %89, %90, %91, %92, %93, %94, %95"
#define DNC_NAMES_100 DNC_NAMES_96 ", %96, %97, %98, %99"
#define DNC_FOUR(i) "+f"(d[i]), "+f"(d[i + 1]), "+f"(d[i + 2]), "+f"(d[i + 3])
#define DNC_EIGHT(i) DNC_FOUR(i), DNC_FOUR(i + 4)
#define DNC_SUMS_32 DNC_EIGHT(0), DNC_EIGHT(8), DNC_EIGHT(16), DNC_EIGHT(24)
#define DNC_SUMS_56 DNC_SUMS_32, DNC_EIGHT(32), DNC_EIGHT(40), DNC_EIGHT(48)
#define DNC_SUMS_96 DNC_SUMS_56, DNC_EIGHT(56), DNC_EIGHT(64), DNC_EIGHT(72), DNC_EIGHT(80), DNC_EIGHT(88)
#define DNC_SUMS_100 DNC_SUMS_96, DNC_FOUR(96)

#define DNC_WGMMA_AS(shape, type, sums, descriptors, flag, transposes)                      \
  asm volatile("{\n.reg .pred add;\nsetp.ne.b32 add, " flag ", 0;\n"                        \
               "wgmma.mma_async.sync.aligned." shape ".f32." type "." type                  \
               " {" DNC_NAMES_##sums "}, " descriptors ", add, 1, 1" transposes ";\n}"      \
               : DNC_SUMS_##sums : "l"(a), "l"(b), "r"(int(accumulate)))
#define DNC_WGMMA(n, sums, descriptors, flag, transposes)                                   \
  if constexpr (N == n && std::is_same_v<T, __half>)                                        \
    DNC_WGMMA_AS("m64n" #n "k16", "f16", sums, descriptors, flag, transposes);              \
  if constexpr (N == n && std::is_same_v<T, __nv_bfloat16>)                                 \
    DNC_WGMMA_AS("m64n" #n "k16", "bf16", sums, descriptors, flag, transposes);             \
  if constexpr (N == n && std::is_same_v<T, float>)                                         \
    DNC_WGMMA_AS("m64n" #n "k8", "tf32", sums, descriptors, flag, "")
// clang-format on

// d (64 × N) = a (64 × 32 bytes) · bᵀ (N × 32 bytes), plus d if `accumulate`, from descriptors of
// shared memory. In warp w, lane 4g + t holds row 16w + 8h + g, column 8j + 2t + e in d[4j + 2h +
// e].
template <class T, int N>
__device__ __forceinline__ void wgmma(float* d, uint64_t a, uint64_t b, bool accumulate) {
  static_assert(N == 112 || N == 200);
  DNC_WGMMA(112, 56, "%56, %57", "%58", ", 0, 0");
  DNC_WGMMA(200, 100, "%100, %101", "%102", ", 0, 0");
}

// The same for operands whose contiguous axis is the one that is not summed. TF32 has no such form.
template <class T, int N>
__device__ __forceinline__ void wgmma_transposed(float* d, uint64_t a, uint64_t b,
                                                 bool accumulate) {
  static_assert((N == 64 || N == 192) && sizeof(T) == 2);
  DNC_WGMMA(64, 32, "%32, %33", "%34", ", 1, 1");
  DNC_WGMMA(192, 96, "%96, %97", "%98", ", 1, 1");
}

}  // namespace dnc::ptx
