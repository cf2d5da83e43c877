// The depthwise atom convolution, up to 7×7, with stride 1 or 2.
//
// A lane is a channel, so every access is coalesced and no lane needs another's data. A warp walks
// down a narrow strip of one image, and keeps the channel's filter and a window of running sums in
// registers: at 7×7, a row of 13 loads feeds 343 multiply-adds. Backward, half of the blocks give
// dX and the others dK, side by side. Blocks are persistent: they compose K = A·D first, or apply
// Aᵀ to dK last.
#include "cuda/conv_common.cuh"

namespace dnc {
namespace {

constexpr int kWarps = 4, kThreads = kWarps * kWarp;

// Filters are K × K; a smaller one fills the top left corner. S is the stride.
// A strip is this many columns of the target: 7 divides ImageNet's sizes, but stride 2 needs pairs.
template <int S, bool kBackward>
constexpr int kWidth = kBackward && S == 2 ? 8 : 7;

// As many as the registers allow.
template <int K, int S>
constexpr int kBlocksPerMultiprocessor = K == 3             ? 4
                                         : K == 7 && S == 2 ? 2
                                                            : 3;

template <class T>
struct Params {
  Pass<T> pass;
  int strips;  // in an image
  Partials partials;
};

__device__ __forceinline__ int channel() { return blockIdx.x * kWarp + threadIdx.x % kWarp; }

// One channel of one image, from column `x` on. Outside the image it reads zeros and drops writes.
template <class T, int N>
class Strip {
 public:
  using Value = std::remove_const_t<T>;

  __device__ Strip(T* tensor, int64_t image, int height, int width, int channels, int x)
      : first_(tensor + (image * height * width + x) * channels + channel()),
        height_(height),
        width_(width),
        pitch_(channels * int(sizeof(T))) {
    const int begin = min(max(-x, 0), N), end = min(max(width - x, 0), N);
    columns_ = channel() < channels ? (1 << end) - (1 << begin) : 0;
  }

  // The values stay in T, so that nothing waits for the load until they are used.
  __device__ __forceinline__ void load(int y, Value (&values)[N]) const {
    const unsigned inside = columns(y);
    const T* row = skip_bytes(first_, int64_t(y) * width_ * pitch_);
#pragma unroll
    for (int j = 0; j < N; ++j, row = skip_bytes(row, pitch_))
      values[j] = inside >> j & 1 ? *row : Value{};
  }

  __device__ __forceinline__ void store(int y, const float (&values)[N]) const {
    const unsigned inside = columns(y);
    T* row = skip_bytes(first_, int64_t(y) * width_ * pitch_);
#pragma unroll
    for (int j = 0; j < N; ++j, row = skip_bytes(row, pitch_)) {
      if (inside >> j & 1) *row = from_float<T>(values[j]);
    }
  }

 private:
  __device__ unsigned columns(int y) const { return y >= 0 && y < height_ ? columns_ : 0; }

  T* first_;
  int height_, width_, pitch_;
  unsigned columns_;
};

template <class T, int N>
__device__ __forceinline__ void widen(const T (&from)[N], float (&to)[N]) {
#pragma unroll
  for (int j = 0; j < N; ++j) to[j] = to_float(from[j]);
}

// Moves a window kStep rows down the image, and fills its new rows with `value`.
template <int kStep, int kRows, int N>
__device__ __forceinline__ void slide(float (&window)[kRows][N], float value) {
#pragma unroll
  for (int i = 0; i < kRows; ++i) {
#pragma unroll
    for (int j = 0; j < N; ++j) window[i][j] = i + kStep < kRows ? window[i + kStep][j] : value;
  }
}

// A value for each tap and lane. The padding lets threads read down a column too.
template <int K>
using Filters = float[K * K][kWarp + 1];

// K = A·D for the block's channels. Here a lane is a tap, so that a warp's loads stay contiguous.
template <int K, class T>
__device__ __forceinline__ void compose(const Pass<T>& pass, float (&filter)[K][K]) {
  Filters<K>& filters = *shared_memory<Filters<K>>();
  const ConvShape& s = pass.shape;
  constexpr int kShare = kWarp / kWarps;
  const int lane = threadIdx.x % kWarp, first = threadIdx.x / kWarp * kShare;
  for (int i = lane; i < K * K; i += kWarp) {
    const int atoms = i / K < s.kernel_h && i % K < s.kernel_w ? s.num_atoms : 0;
    float sums[kShare] = {};
    for (int k = 0; k < atoms; ++k) {
      const float d = __ldg(pass.atoms + k * pass.taps() + i / K * s.kernel_w + i % K);
#pragma unroll
      for (int c = 0; c < kShare; ++c) {
        const int64_t row = min(int(blockIdx.x) * kWarp + first + c, s.in_channels - 1);
        sums[c] += __ldg(pass.coefficients + row * s.num_atoms + k) * d;
      }
    }
#pragma unroll
    for (int c = 0; c < kShare; ++c) filters[i][first + c] = sums[c];
  }
  __syncthreads();
#pragma unroll
  for (int i = 0; i < K * K; ++i) filter[i / K][i % K] = filters[i][lane];
}

// The block's part of dD = Aᵀ·dK.
template <int K, class T>
__device__ __forceinline__ void contract(const Params<T>& p, const float (&grad_filter)[K][K]) {
  Filters<K>& sums = *shared_memory<Filters<K>>();
  const ConvShape& s = p.pass.shape;
  const int lane = threadIdx.x % kWarp, first = blockIdx.x * kWarp;
  for (int warp = 0; warp < kWarps; ++warp) {
    __syncthreads();
    if (threadIdx.x / kWarp != warp) continue;
#pragma unroll
    for (int i = 0; i < K * K; ++i)
      sums[i][lane] = grad_filter[i / K][i % K] + (warp ? sums[i][lane] : 0);
  }
  __syncthreads();
  float* row = p.partials.row(blockIdx.y * gridDim.x + blockIdx.x);
  for (int i = threadIdx.x; i < p.partials.width; i += kThreads) {
    const int tap = i % p.pass.taps();
    const float* a = p.pass.coefficients + int64_t(first) * s.num_atoms + i / p.pass.taps();
    const float* channels = sums[tap / s.kernel_w * K + tap % s.kernel_w];
    float sum = 0;
    for (int c = 0; c < min(kWarp, s.in_channels - first); ++c)
      sum += __ldg(a + c * s.num_atoms) * channels[c];
    row[i] = sum;
  }
}

// Each step reads S rows of x, and completes one row of y.
template <class T, int K, int S>
__device__ __forceinline__ void forward_strip(const Pass<T>& pass, int64_t image, int strip,
                                              const float (&filter)[K][K]) {
  constexpr int W = kWidth<S, false>, kInputs = (W - 1) * S + K, kOpen = ceil_div(K, S);
  const ConvShape& s = pass.shape;
  const Strip<const T, kInputs> x(pass.x, image, s.in_h, s.in_w, s.in_channels,
                                  strip * W * S - s.pad_w);
  const Strip<T, W> y(pass.target, image, s.out_h, s.out_w, s.in_channels, strip * W);
  const float bias = pass.bias && channel() < s.in_channels ? pass.bias[channel()] : 0;

  float sums[kOpen][W];  // row i belongs to y's row step − (kOpen − 1) + i
  slide<kOpen>(sums, bias);
  T next[S][kInputs];
#pragma unroll
  for (int r = 0; r < S; ++r) x.load(r - s.pad_h, next[r]);
#pragma unroll 1
  for (int step = 0; step < s.out_h + kOpen - 1; ++step) {
#pragma unroll
    for (int r = 0; r < S; ++r) {
      const int row = step * S + r - s.pad_h;
      float inputs[kInputs];
      widen(next[r], inputs);
      x.load(row + S, next[r]);
      if (row < 0 || row >= s.in_h) continue;
#pragma unroll
      for (int a = r; a < K; a += S) {
#pragma unroll
        for (int b = 0; b < K; ++b) {
#pragma unroll
          for (int j = 0; j < W; ++j)
            sums[kOpen - 1 - a / S][j] += filter[a][b] * inputs[j * S + b];
        }
      }
    }
    y.store(step - (kOpen - 1), sums[0]);
    slide<1>(sums, bias);
  }
}

// Backward, a strip is W columns of x or dX, from one at which a filter starts. Each step reads a
// row of dY, and meets the K rows of the strip from row step·S − pad on.
template <class T, int K, int S>
struct BackwardStrip {
  static constexpr int W = kWidth<S, true>, kBefore = (K - 1) / S, kInputs = kBefore + W / S;

  const Pass<T>& pass;
  int64_t image;
  int left;

  __device__ BackwardStrip(const Pass<T>& pass, int64_t image, int strip)
      : pass(pass), image(image), left(strip * W - pass.shape.pad_w % S) {}

  template <class Value>
  __device__ Strip<Value, W> of(Value* tensor) const {
    return {tensor, image, pass.shape.in_h, pass.shape.in_w, pass.shape.in_channels, left};
  }

  // For each step: before(top row), add(a, b, column, dY) for every product, after(top row).
  template <class Before, class Add, class After>
  __device__ __forceinline__ void walk(Before before, Add add, After after) const {
    const ConvShape& s = pass.shape;
    const Strip<const T, kInputs> grad_y(pass.source, image, s.out_h, s.out_w, s.in_channels,
                                         (left + s.pad_w) / S - kBefore);
    T next[kInputs];
    grad_y.load(0, next);
#pragma unroll 1
    for (int step = 0; step < s.out_h; ++step) {
      float grads[kInputs];
      widen(next, grads);
      before(step * S - s.pad_h);
      grad_y.load(step + 1, next);
#pragma unroll
      for (int a = 0; a < K; ++a) {
#pragma unroll
        for (int b = 0; b < K; ++b) {
#pragma unroll
          for (int j = b % S; j < W; j += S) add(a, b, j, grads[kBefore + (j - b) / S]);
        }
      }
      after(step * S - s.pad_h);
    }
  }

  __device__ __forceinline__ void input_gradient(const float (&filter)[K][K]) const {
    const Strip<T, W> grad_x = of(pass.target);
    float sums[K][W] = {};
    walk([](int) {}, [&](int a, int b, int j, float grad) { sums[a][j] += filter[a][b] * grad; },
         [&](int top) {
#pragma unroll
           for (int r = 0; r < S; ++r) grad_x.store(top + r, sums[r]);
           slide<S>(sums, 0);
         });
#pragma unroll 1
    for (int y = pass.shape.out_h * S - pass.shape.pad_h; y < pass.shape.in_h; ++y) {
      grad_x.store(y, sums[0]);
      slide<1>(sums, 0);
    }
  }

  __device__ __forceinline__ void filter_gradient(float (&grad_filter)[K][K]) const {
    const Strip<const T, W> x = of(pass.x);
    float window[K][W];
    T next[S][W];
#pragma unroll
    for (int a = 0; a < K - S; ++a) {
      x.load(a - pass.shape.pad_h, next[0]);
      widen(next[0], window[a]);
    }
#pragma unroll
    for (int r = 0; r < S; ++r) x.load(K - S + r - pass.shape.pad_h, next[r]);
    walk(
        [&](int top) {
#pragma unroll
          for (int r = 0; r < S; ++r) {
            widen(next[r], window[K - S + r]);
            x.load(top + K + r, next[r]);
          }
        },
        [&](int a, int b, int j, float grad) { grad_filter[a][b] += window[a][j] * grad; },
        [&](int) { slide<S>(window, 0); });
  }
};

// The grid is (32 channels, strips, gradients).
template <class T, int K, int S, bool kBackward>
__global__ void __launch_bounds__(kThreads, kBlocksPerMultiprocessor<K, S>)
    depthwise(const __grid_constant__ Params<T> p) {
  ptx::let_next_kernel_start();
  const auto for_each_strip = [&](auto visit) {
    const int count = p.pass.shape.batch * p.strips;
    for (int i = blockIdx.y * kWarps + warp_index(); i < count; i += gridDim.y * kWarps)
      visit(i / p.strips, i % p.strips);
  };
  using Backward = BackwardStrip<T, K, S>;
  float filter[K][K] = {};  // or its gradient
  if constexpr (!kBackward) {
    compose(p.pass, filter);
    for_each_strip([&](int image, int i) { forward_strip<T, K, S>(p.pass, image, i, filter); });
  } else if (p.pass.target && blockIdx.z == 0) {
    compose(p.pass, filter);
    for_each_strip([&](int image, int i) { Backward(p.pass, image, i).input_gradient(filter); });
  } else {
    for_each_strip([&](int image, int i) { Backward(p.pass, image, i).filter_gradient(filter); });
    contract(p, filter);
  }
}

template <class T, int K, int S, bool kBackward>
void run(const Arguments& args, const Pass<T>& pass) {
  const ConvShape& s = pass.shape;
  const int strips = ceil_div(kBackward ? s.in_w + s.pad_w % S : s.out_w, kWidth<S, kBackward>);
  require(s.batch * strips < 1 << 30 && s.in_channels < 1 << 24, "the input is too large");
  // One wave of blocks, in which every warp gets about as many strips.
  const int groups = ceil_div(s.in_channels, kWarp), results = !!pass.target + !!pass.grad_atoms;
  const int room =
      kBlocksPerMultiprocessor<K, S> * multiprocessors(args) / groups / std::max(results, 1);
  const int rounds = ceil_div(s.batch * strips, std::max(room, 1) * kWarps);
  const int blocks = ceil_div(s.batch * strips, rounds * kWarps);
  Workspace workspace(args);
  const Partials partials(pass, groups * blocks, workspace);
  if (!workspace.ready()) return;

  launch(depthwise<T, K, S, kBackward>, Grid(groups, blocks, results), kThreads, sizeof(Filters<K>),
         args, Params<T>{pass, strips, partials});
  partials.sum_into(pass.grad_atoms, args);
}

template <class T, int K>
void run(const Arguments& args, const Pass<T>& pass) {
  if (pass.shape.stride_h == 1) {
    pass.backward ? run<T, K, 1, true>(args, pass) : run<T, K, 1, false>(args, pass);
  } else {
    pass.backward ? run<T, K, 2, true>(args, pass) : run<T, K, 2, false>(args, pass);
  }
}

}  // namespace

DNC_KERNEL(conv_depthwise) {
  dispatch_float(args.tensor("x").dtype, [&]<class T>() {
    const Pass<T> pass(args);
    const ConvShape& s = pass.shape;
    const int size = std::max(s.kernel_h, s.kernel_w);
    require(s.groups == s.in_channels && s.groups == s.out_channels && size <= 7 &&
                s.stride_h == s.stride_w && s.stride_h <= 2 && s.dilation_h == 1 &&
                s.dilation_w == 1,
            "the depthwise kernel cannot run this shape");
    size <= 3 ? run<T, 3>(args, pass) : size <= 5 ? run<T, 5>(args, pass) : run<T, 7>(args, pass);
  });
}

}  // namespace dnc
