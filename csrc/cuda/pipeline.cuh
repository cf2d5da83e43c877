// What the Hopper kernels share: operand layouts, tensor maps, and rings of asynchronous stages.
#pragma once

#include "cuda/conv_common.cuh"
#include "cuda/hopper.cuh"

namespace dnc {

constexpr int kWarpgroup = 4 * kWarp;

// Channels come in slices of 128 bytes, which are four wgmma steps deep.
constexpr int kSliceBytes = 128, kSliceUnits = 8, kSliceSteps = 4;
template <class T>
constexpr int kSlice = kSliceBytes / sizeof(T);

inline void require_hopper(const Arguments& args) {
  require(device_attribute(args, cudaDevAttrComputeCapabilityMajor) == 9,
          "this kernel needs a GPU of compute capability 9.0");
}

// Whether the layer is dense and 3×3, with padding 1, and each pixel is whole units.
template <class T>
bool is_plain_3x3(const ConvShape& s) {
  return s.kernel_h == 3 && s.kernel_w == 3 && s.pad_h == 1 && s.pad_w == 1 && s.dilation_h == 1 &&
         s.dilation_w == 1 && s.groups == 1 && s.stride_h == s.stride_w &&
         s.in_channels % kUnit<T> == 0 && s.out_channels % kUnit<T> == 0;
}

__device__ __forceinline__ uint64_t descriptor(const void* start, int leading_bytes,
                                               int stride_bytes) {
  const uint32_t low = (ptx::shared_address(start) & 0x3ffff) >> 4 | leading_bytes >> 4 << 16;
  return uint64_t(stride_bytes >> 4) << 32 | low;
}

// Pixels: one slice of a pixel in each 128-byte row, with unit u of row r at u ^ (r % 8). The
// swizzle acts on addresses, so an operand may start at any row, and its groups of 8 rows may be
// any number of rows apart. `slice_pitch` is for transposed operands wider than one slice.
__device__ __forceinline__ uint64_t pixel_descriptor(const void* start, int group_pitch,
                                                     int slice_pitch = 16) {
  return descriptor(start, slice_pitch, group_pitch) | uint64_t(1) << 62;
}

// Weights: 64 rows of one slice, unswizzled, as [step][row / 8][unit % 2][row % 8].
constexpr int kWeightUnits = 64 * kSliceUnits, kWeightBytes = 16 * kWeightUnits;

__device__ __forceinline__ int weight_place(int row, int unit) {
  return ((unit / 2 * 8 + row / 8) * 2 + unit % 2) * 8 + row % 8;
}

// Starts sums (64 × N) = weights · pixelsᵀ over one slice, or adds that to them.
template <class T, int N>
__device__ __forceinline__ void multiply_slice(float (&sums)[N / 2], const char* weights,
                                               const char* pixels, int group_pitch,
                                               bool accumulate) {
  const uint64_t a = descriptor(weights, 128, 256), b = pixel_descriptor(pixels, group_pitch);
  ptx::wgmma_fence();
#pragma unroll
  for (int step = 0; step < kSliceSteps; ++step) {
    // Descriptors count in units.
    ptx::wgmma<T, N>(sums, a + step * (kWeightUnits / kSliceSteps), b + step * 2,
                     accumulate || step > 0);
  }
  ptx::wgmma_commit();
}

// A block's shared memory: its barriers, then its buffers, aligned for the swizzle.
constexpr int kSharedOverhead = 2048;

template <class Barriers>
__device__ __forceinline__ char* shared_buffers() {
  static_assert(sizeof(Barriers) <= 1024);
  char* end = shared_memory<char>() + sizeof(Barriers);
  return end + (-ptx::shared_address(end) & 1023);
}

template <class Kernel>
__global__ void __launch_bounds__(Kernel::kThreads, 1)
    hopper(const __grid_constant__ Kernel kernel) {
  if constexpr (ptx::kHopper) {
    ptx::let_next_kernel_start();
    kernel.run();
  } else {
    __trap();
  }
}

// Runs kernel.run() on blocks of Kernel::kThreads threads, early: it follows its own packing.
template <class Kernel>
void launch_hopper(const Kernel& kernel, Grid grid, int buffer_bytes, const Arguments& args) {
  launch<Start::kEarly>(hopper<Kernel>, grid, Kernel::kThreads, kSharedOverhead + buffer_bytes,
                        args, kernel);
}

constexpr int kMaxSlots = 20;

struct RingBarriers {
  uint64_t full[kMaxSlots], empty[kMaxSlots];

  // One thread calls this before a __syncthreads. `readers` arrivals release a slot.
  __device__ void init(int slots, int readers) {
    for (int i = 0; i < slots; ++i) {
      ptx::barrier_init(full + i, 1);
      ptx::barrier_init(empty + i, readers);
    }
    ptx::fence_async_proxy();
  }
};

// One lane arrives, `count` times, for its whole warp.
__device__ __forceinline__ void warp_arrive(uint64_t* barrier, int count = 1) {
  __syncwarp();
  if (threadIdx.x % kWarp == 0) ptx::barrier_arrive(barrier, count);
}

// One thread's place in a ring of buffers that a producer thread fills and consumer warps read.
struct Ring {
  RingBarriers* barriers;
  char* buffers;
  int bytes, slots;
  int slot = 0, parity = 0;

  __device__ char* buffer() const { return buffers + slot * bytes; }
  __device__ uint64_t* full() const { return barriers->full + slot; }

  __device__ void advance() {
    if (++slot == slots) slot = 0, parity ^= 1;
  }

  // Producer: waits until the slot is free. Copies of `count` bytes must then report to full().
  __device__ void claim(int count) const {
    ptx::barrier_wait(barriers->empty + slot, parity ^ 1);
    ptx::barrier_arrive_expecting(full(), count);
  }

  __device__ void push(const void* from, int count) {
    claim(count);
    ptx::copy_bulk(buffer(), from, count, full());
    advance();
  }

  // Consumer. Lanes leave the wait one by one, and wgmma needs them together.
  __device__ void wait() const {
    ptx::barrier_wait(full(), parity);
    __syncwarp();
  }
  __device__ void release(int count = 1) const { warp_arrive(barriers->empty + slot, count); }
  // After plain loads: racecheck does not take one lane's arrival to order those of the others.
  __device__ void release_each_lane() const { ptx::barrier_arrive(barriers->empty + slot); }
  __device__ void release_previous() const {
    warp_arrive(barriers->empty + (slot ? slot : slots) - 1);
  }
};

// The driver's function, found at run time so that the library loads without a driver.
inline auto tensor_map_encoder() {
  static void* const function = [] {
    void* found = nullptr;
#if CUDART_VERSION >= 12050
    check(cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &found, 12000,
                                           cudaEnableDefault));
#else
    check(cudaGetDriverEntryPoint("cuTensorMapEncodeTiled", &found, cudaEnableDefault));
#endif
    if (!found) throw std::runtime_error("CUDA: the driver has no cuTensorMapEncodeTiled");
    return found;
  }();
  return reinterpret_cast<decltype(&cuTensorMapEncodeTiled)>(function);
}

// Every `stride`-th row and column of a (batch, height, width, channels) tensor.
template <class T>
struct Plane {
  const T* data;
  int64_t batch, height, width, channels;
  int stride, first_row, first_column;
};

// For copy_box at (channel, image, x, y): one slice of [rows][columns][images] pixels, swizzled,
// with zeros outside the plane. Floats arrive rounded to TF32.
template <class T>
CUtensorMap tensor_map(const Arguments& args, const Plane<T>& plane, int rows, int columns,
                       int images) {
  const cuuint64_t pixel = plane.channels * sizeof(T), row = plane.width * pixel;
  const cuuint64_t sizes[] = {cuuint64_t(plane.channels), cuuint64_t(plane.batch),
                              cuuint64_t(ceil_div(plane.width - plane.first_column, plane.stride)),
                              cuuint64_t(ceil_div(plane.height - plane.first_row, plane.stride))};
  const cuuint64_t strides[] = {plane.height * row, plane.stride * pixel, plane.stride * row};
  const cuuint32_t box[] = {kSlice<T>, cuuint32_t(images), cuuint32_t(columns), cuuint32_t(rows)};
  const cuuint32_t steps[] = {1, 1, 1, 1};
  const T* first =
      plane.data + (plane.first_row * plane.width + plane.first_column) * plane.channels;
  const auto type =
      sizeof(T) == 4 ? CU_TENSOR_MAP_DATA_TYPE_TFLOAT32 : CU_TENSOR_MAP_DATA_TYPE_UINT16;
  check(cudaSetDevice(args.device));  // the driver needs a context on this thread
  CUtensorMap map;
  const CUresult status =
      tensor_map_encoder()(&map, type, 4, const_cast<T*>(first), sizes, strides, box, steps,
                           CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
                           CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  if (status != CUDA_SUCCESS) throw std::runtime_error("CUDA: the driver refused a tensor map");
  return map;
}

}  // namespace dnc
