// What the atom-convolution kernels share: their arguments, scratch memory, the packing of A, and
// the fixed-order sums that make the atoms' gradient reproducible.
#pragma once

#include <algorithm>

#include "conv.h"
#include "cuda/common.cuh"

namespace dnc {

// A unit is 16 bytes of channels: what one thread loads, and one row of a tensor-core matrix.
template <class T>
constexpr int kUnit = 16 / sizeof(T);
template <class T>
using Unit = Vector<T, kUnit<T>>;

template <int N>
using Floats = Vector<float, N>;

// One pass moves a source tensor to a target tensor: x to y forward, dY to dX backward.
template <class T>
struct Pass {
  ConvShape shape;
  bool backward;
  int source_channels, target_channels;
  const T* source;
  T* target;  // null if dX is not needed
  const T* x;
  const float *atoms, *coefficients, *bias;
  float* grad_atoms;  // null if not needed

  explicit Pass(const Arguments& args)
      : shape(conv_shape(args, "y")),
        backward(args.integer("backward")),
        source_channels(backward ? shape.out_channels : shape.in_channels),
        target_channels(backward ? shape.in_channels : shape.out_channels),
        source(args.tensor(backward ? "y" : "x").as<T>()),
        target(args.tensor(backward ? "grad_x" : "y").as<T>()),
        x(args.tensor("x").as<T>()),
        atoms(args.tensor("atoms").as<float>()),
        coefficients(args.tensor("coefficients").as<float>()),
        bias(args.tensor("bias").as<float>()),
        grad_atoms(args.tensor("grad_atoms").as<float>()) {
    require((uintptr_t(source) | uintptr_t(target) | uintptr_t(x)) % 16 == 0,
            "the CUDA convolutions need tensors aligned to 16 bytes");
  }

  __host__ __device__ int taps() const { return shape.kernel_h * shape.kernel_w; }

  // One atom's coefficients from N source channels to a target channel. Zero where none joins them.
  template <int N>
  __device__ Floats<N> mix(int target_channel, int first_source, int atom) const {
    const int sources = source_channels / shape.groups, width = shape.in_channels / shape.groups;
    const int group = target_channel / (target_channels / shape.groups);
    const bool exists = target_channel < target_channels && atom < shape.num_atoms;
    Floats<N> values;
#pragma unroll
    for (int i = 0; i < N; ++i) {
      const int channel = first_source + i, n = backward ? channel : target_channel;
      const int c = (backward ? target_channel : channel) - group * width;
      const bool joined = exists && channel >= group * sources && channel < (group + 1) * sources;
      values[i] =
          joined ? __ldg(coefficients + (int64_t(n) * width + c) * shape.num_atoms + atom) : 0;
    }
    return values;
  }
};

// Scratch memory from torch's allocator. A call that passes `workspace_bytes`, a number on the
// host, only asks how much the same call will need.
class Workspace {
 public:
  explicit Workspace(const Arguments& args) : args_(args) {}

  template <class T>
  T* take(int64_t count) {
    const uintptr_t address = uintptr_t(args_.tensor("workspace").data) + used_;
    used_ += ceil_div(count * int64_t(sizeof(T)), 256) * 256;
    return reinterpret_cast<T*>(address);
  }

  // Call after the last take(). If false, the question is answered and nothing may be launched.
  bool ready() const {
    if (int64_t* answer = args_.tensor("workspace_bytes").as<int64_t>()) {
      *answer = used_;
      return false;
    }
    require(used_ <= args_.tensor("workspace").size(0), "the workspace is too small");
    return true;
  }

 private:
  const Arguments& args_;
  int64_t used_ = 0;
};

// Weights, rearranged for the tensor cores on every call, so that they cannot be stale. A `Packing`
// has `targets` (a multiple of 8) × `units` × `items` units, where an item is an atom or a tap. It
// gives the values(target, first channel, item) of a unit, and its place(target, unit, item).
// With `tf32` they are rounded, since the tensor cores would truncate them.
template <class Packing>
__host__ __device__ int64_t packed_units(const Packing& packing) {
  return int64_t(packing.targets) * packing.units * packing.items;
}

template <class T, class Packing>
__global__ void pack_weights(Packing packing, bool tf32, Unit<T>* packed) {
  ptx::let_next_kernel_start();
  const unsigned index = blockIdx.x * blockDim.x + threadIdx.x;
  if (index >= packed_units(packing)) return;
  // Neighbouring threads take the items of 8 neighbouring channels, which are close in A.
  const int item = index / 8 % packing.items, octet = index / 8 / packing.items;
  const int target = octet % (packing.targets / 8) * 8 + index % 8;
  const int unit = octet / (packing.targets / 8);
  const Floats<kUnit<T>> exact = packing.values(target, unit * kUnit<T>, item);
  Unit<T> values;
#pragma unroll
  for (int i = 0; i < kUnit<T>; ++i) {
    values[i] = from_float<T>(tf32 ? ptx::round_to_tf32(exact[i]) : exact[i]);
  }
  packed[packing.place(target, unit, item)] = values;
}

template <class T, class Packing>
void pack(const Arguments& args, const Packing& packing, Unit<T>* packed,
          bool tf32 = std::is_same_v<T, float>) {
  require(packed_units(packing) <= INT32_MAX, "the layer has too many coefficients");
  launch(pack_weights<T, Packing>, ceil_div(packed_units(packing), 128), 128, 0, args, packing,
         tf32, packed);
}

// A step in bytes is one 64-bit addition. For a step in elements the compiler makes it two.
template <class T>
__device__ __forceinline__ T* skip_bytes(T* pointer, int64_t bytes) {
  using Byte = std::conditional_t<std::is_const_v<T>, const char, char>;
  return reinterpret_cast<T*>(reinterpret_cast<Byte*>(pointer) + bytes);
}

// Through a shuffle, which tells the compiler that whatever follows from it is uniform.
__device__ __forceinline__ int warp_index() {
  return __shfl_sync(kFullWarp, threadIdx.x / kWarp, 0);
}

// One of the sums of warp_sum_each, or none if `index` is negative.
struct LaneSum {
  int index;
  float value;
};

// Sums each of N values over the warp, and leaves each sum in one lane. At every step a lane gives
// half of its values away, so 9 sums take 12 shuffles instead of 45.
template <int N, int kDistance = kWarp / 2>
__device__ __forceinline__ LaneSum warp_sum_each(const float (&values)[N], int first = 0,
                                                 int count = N) {
  if constexpr (kDistance == 0) {
    static_assert(N == 1);
    return {count > 0 ? first : -1, values[0]};
  } else {
    constexpr int kHalf = (N + 1) / 2;
    const bool upper = threadIdx.x & kDistance;
    float kept[kHalf];
#pragma unroll
    for (int i = 0; i < kHalf; ++i) {
      const float low = values[i], high = i + kHalf < N ? values[i + kHalf] : 0;
      kept[i] = (upper ? high : low) + __shfl_xor_sync(kFullWarp, upper ? low : high, kDistance);
    }
    return warp_sum_each<kHalf, kDistance / 2>(kept, upper ? first + kHalf : first,
                                               upper ? count - kHalf : min(count, kHalf));
  }
}

// total[i] = Σ partials[row][i], one block for each i.
static __global__ void sum_rows(const float* partials, int64_t rows, float* total) {
  ptx::wait_for_previous_kernel();
  float sum = 0;
  for (int64_t row = threadIdx.x; row < rows; row += blockDim.x) {
    sum += partials[row * gridDim.x + blockIdx.x];
  }
  sum = block_sum(sum, shared_memory<float>());
  if (threadIdx.x == 0) total[blockIdx.x] = sum;
}

// The atoms' gradient in parts: each block or warp owns a row, so that no sum depends on timing.
struct Partials {
  float* data;  // (rows, m, kh, kw), or null if the gradient is not needed
  int64_t rows;
  int width;

  template <class T>
  Partials(const Pass<T>& pass, int64_t rows, Workspace& workspace)
      : rows(rows), width(pass.shape.num_atoms * pass.taps()) {
    data = pass.grad_atoms ? workspace.take<float>(rows * width) : nullptr;
  }

  __device__ float* row(int64_t index) const { return data + index * width; }

  void sum_into(float* grad_atoms, const Arguments& args) const {
    const int warps = rows > 128 ? 8 : 1;
    if (grad_atoms)
      launch<Start::kEarly>(sum_rows, width, warps * kWarp, warps * sizeof(float), args, data, rows,
                            grad_atoms);
  }
};

}  // namespace dnc
