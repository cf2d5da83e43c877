// Frozen normalisation, residual and ReLU in one pass each way. A thread owns N adjacent channels,
// which it moves as 16 bytes, keeps their constants in registers, and walks down the rows. The
// gradients of the weight and bias are summed in a fixed order: thread, block, then a second
// launch.
#include "cuda/common.cuh"
#include "norm.h"

namespace dnc::norm {
namespace {

constexpr int kThreads = 256;
constexpr int kForwardRows = 4;  // for each thread, to repay loading the constants

// A block is `columns` threads across the channels by kThreads / columns down the rows.
// blockIdx.y moves across, and blockIdx.x down.
template <int N>
struct Place {
  int channel, line, lines;
  bool inside;

  __device__ Place(int columns, int channels)
      : channel((blockIdx.y * columns + threadIdx.x % columns) * N),
        line(threadIdx.x / columns),
        lines(kThreads / columns),
        inside(channel < channels) {}

  __device__ int64_t first_row() const { return int64_t{blockIdx.x} * lines + line; }
  __device__ int64_t row_step() const { return int64_t{gridDim.x} * lines; }
};

int block_columns(int vectors) {
  int columns = 1;
  while (columns < vectors && columns < kWarp) columns *= 2;
  return columns;
}

template <int N>
struct Constants {
  float mean[N], scale[N], bias[N];

  __device__ Constants(const Channels<float>& norm, int channel) {
#pragma unroll
    for (int i = 0; i < N; ++i) {
      mean[i] = norm.mean[channel + i];
      scale[i] = norm.weight[channel + i] * rsqrtf(norm.variance[channel + i] + norm.eps);
      bias[i] = norm.bias[channel + i];
    }
  }

  // An explicit fma, so that the backward pass finds the very signs that the forward pass did.
  __device__ float apply(int i, float x) const { return fmaf(x - mean[i], scale[i], bias[i]); }
};

// A map that is absent reads as zeros, and is not written.
template <int N, class T>
__device__ __forceinline__ Vector<T, N> load(const T* map, int64_t at) {
  return map ? *reinterpret_cast<const Vector<T, N>*>(map + at) : Vector<T, N>{};
}
template <int N, class T>
__device__ __forceinline__ void store(T* map, int64_t at, const Vector<T, N>& values) {
  if (map) *reinterpret_cast<Vector<T, N>*>(map + at) = values;
}

template <class T, int N>
__global__ void __launch_bounds__(kThreads) forward_kernel(Forward<T, float> p, int columns) {
  const Place<N> place(columns, p.channels);
  if (!place.inside) return;
  const Constants<N> constants(p.norm, place.channel);
  for (int64_t row = place.first_row(); row < p.rows; row += place.row_step()) {
    const int64_t at = row * p.channels + place.channel;
    const Vector<T, N> x = load<N>(p.x, at), residual = load<N>(p.residual, at);
    Vector<T, N> y;
#pragma unroll
    for (int i = 0; i < N; ++i) {
      const float value = constants.apply(i, to_float(x[i])) + to_float(residual[i]);
      y[i] = from_float<T>(p.relu && value < 0 ? 0 : value);  // keeps a NaN
    }
    store(p.y, at, y);
  }
}

// partials: (gridDim.x, 2, channels), the sums of grad·(x − mean) and of grad.
// Left to choose its own number of blocks, ptxas spills to fit one more.
template <class T, int N>
__global__ void __launch_bounds__(kThreads, 2)
    backward_kernel(Backward<T, float> p, int columns, float* partials) {
  const Place<N> place(columns, p.channels);
  float sums[2][N] = {};
  if (place.inside) {
    const Constants<N> constants(p.norm, place.channel);
    for (int64_t row = place.first_row(); row < p.rows; row += place.row_step()) {
      const int64_t at = row * p.channels + place.channel;
      const Vector<T, N> x = load<N>(p.x, at), y = load<N>(p.y, at);
      const Vector<T, N> grad_y = load<N>(p.grad_y, at), grad_twin = load<N>(p.grad_twin, at);
      Vector<T, N> grad_x, grad_residual;
#pragma unroll
      for (int i = 0; i < N; ++i) {
        const float output = p.y ? to_float(y[i]) : constants.apply(i, to_float(x[i]));
        const float grad = p.relu && output <= 0 ? 0 : to_float(grad_y[i]) + to_float(grad_twin[i]);
        grad_x[i] = from_float<T>(grad * constants.scale[i]);
        grad_residual[i] = from_float<T>(grad);
        sums[0][i] += grad * (to_float(x[i]) - constants.mean[i]);
        sums[1][i] += grad;
      }
      store(p.grad_x, at, grad_x);
      store(p.grad_residual, at, grad_residual);
    }
  }
  if (!p.grad_affine) return;

  float* shared = shared_memory<float>();  // (2, N, kThreads)
#pragma unroll
  for (int i = 0; i < 2 * N; ++i) shared[i * kThreads + threadIdx.x] = sums[i / N][i % N];
  __syncthreads();
  if (!place.inside) return;
  for (int i = place.line; i < 2 * N; i += place.lines) {
    const float* column = shared + i * kThreads + threadIdx.x % columns;
    float sum = 0;
    for (int line = 0; line < place.lines; ++line) sum += column[line * columns];
    partials[(int64_t{2} * blockIdx.x + i / N) * p.channels + place.channel + i % N] = sum;
  }
}

// A warp for each of the 2·channels sums.
__global__ void __launch_bounds__(kThreads)
    finish_kernel(const float* partials, int slabs, Channels<float> norm, int channels,
                  float* grad_affine) {
  const int at = blockIdx.x * (kThreads / kWarp) + threadIdx.x / kWarp, lane = threadIdx.x % kWarp;
  if (at >= 2 * channels) return;
  float sum = 0;
#pragma unroll 8
  for (int slab = lane; slab < slabs; slab += kWarp)
    sum += partials[int64_t{2} * slab * channels + at];
  sum = warp_sum(sum);
  if (lane == 0) grad_affine[at] = at < channels ? sum * rsqrtf(norm.variance[at] + norm.eps) : sum;
}

// A thread for each N channels of an output pixel.
template <class T, int N>
__global__ void __launch_bounds__(kThreads) pool_kernel(Pool<T, float> p) {
  const int vectors = p.channels / N, across = blockIdx.y * kThreads + threadIdx.x;
  if (across >= p.out_w * vectors) return;
  const int channel = across % vectors * N, column = across / vectors;
  const int64_t image = blockIdx.x / p.out_h;
  const int top = int(blockIdx.x % p.out_h) * p.stride - p.padding;
  const int left = column * p.stride - p.padding;
  float sign[N], best[N];
#pragma unroll
  for (int i = 0; i < N; ++i) {
    sign[i] = p.weight[channel + i] < 0 ? -1 : 1;
    best[i] = -INFINITY;
  }
  for (int y = max(top, 0); y < min(top + p.kernel, p.in_h); ++y)
    for (int x = max(left, 0); x < min(left + p.kernel, p.in_w); ++x) {
      const auto values = load<N>(p.x, ((image * p.in_h + y) * p.in_w + x) * p.channels + channel);
#pragma unroll
      for (int i = 0; i < N; ++i) {
        const float value = sign[i] * to_float(values[i]);
        if (value > best[i] || value != value) best[i] = value;
      }
    }
  Vector<T, N> pooled;
#pragma unroll
  for (int i = 0; i < N; ++i) pooled[i] = from_float<T>(sign[i] * best[i]);
  store(p.y, (int64_t{blockIdx.x} * p.out_w + column) * p.channels + channel, pooled);
}

// Runs body<T, N>(): N fills 16 bytes where the channels and the maps' addresses allow, else is 1.
template <class Body>
void dispatch(const Arguments& args, std::initializer_list<const char*> maps, Body body) {
  uintptr_t addresses = 0;
  for (const char* map : maps) addresses |= reinterpret_cast<uintptr_t>(args.tensor(map).data);
  dispatch_float(args.tensor("x").dtype, [&]<class T>() {
    constexpr int kWide = 16 / sizeof(T);
    if (args.tensor("x").size(3) % kWide == 0 && addresses % 16 == 0)
      body.template operator()<T, kWide>();
    else
      body.template operator()<T, 1>();
  });
}

DNC_KERNEL(norm_forward) {
  dispatch(args, {"x", "residual", "y"}, [&]<class T, int N>() {
    const auto p = forward_params<T, float>(args);
    const int vectors = p.channels / N, columns = block_columns(vectors);
    const Grid grid(ceil_div(p.rows, kThreads / columns * kForwardRows),
                    ceil_div(vectors, columns));
    launch(forward_kernel<T, N>, grid, kThreads, 0, args, p, columns);
  });
}

DNC_KERNEL(norm_backward) {
  const auto maps = {"x", "y", "grad_y", "grad_twin", "grad_x", "grad_residual"};
  dispatch(args, maps, [&]<class T, int N>() {
    const auto p = backward_params<T, float>(args);
    const Tensor& partials = args.tensor("partials");
    const int vectors = p.channels / N, columns = block_columns(vectors), slabs = partials.size(0);
    launch(backward_kernel<T, N>, Grid(slabs, ceil_div(vectors, columns)), kThreads,
           2 * N * kThreads * sizeof(float), args, p, columns, partials.as<float>());
    if (!p.grad_affine) return;
    launch(finish_kernel, ceil_div(2 * p.channels, kThreads / kWarp), kThreads, 0, args,
           partials.as<float>(), slabs, p.norm, p.channels, p.grad_affine);
  });
}

DNC_KERNEL(signed_pool) {
  dispatch(args, {"x", "y"}, [&]<class T, int N>() {
    const auto p = pool_params<T, float>(args);
    const Grid grid(p.batch * p.out_h, ceil_div(int64_t{p.out_w} * (p.channels / N), kThreads));
    launch(pool_kernel<T, N>, grid, kThreads, 0, args, p);
  });
}

}  // namespace
}  // namespace dnc::norm
