// A block makes one view, or one band of it. Contrast pivots on the view's mean luma, so a first
// sweep samples the image only to reduce that, and a second samples it again and writes. The pixels
// stay in cache, and nothing but the finished view reaches memory. Blurred views go through tiles
// in shared memory.
#include "augment.h"
#include "cuda/common.cuh"

namespace dnc::augment {
namespace {

constexpr int kThreads = 1024;
constexpr int kTile = 32;  // a pixel for each thread
constexpr int kHaloTile = kTile + 2 * kBlurRadius;

template <int kColours>
struct Colour {
  float c[kColours];

  __device__ float brightness() const {
    return kColours == 3 ? luma(c[0], c[1 % kColours], c[2 % kColours]) : c[0];
  }
};

template <int kColours>
struct Shared {
  Colour<kColours> tile[kHaloTile][kHaloTile];
  float scratch[kThreads / kWarp];
};

template <class Pixel, int kColours>
struct View {
  using Colour = augment::Colour<kColours>;

  const Pixel* image;
  Draw draw;
  int size, stride;  // between pixels
  float mean_luma;

  __device__ Colour sample(int y, int x) const {
    const Tap row = tap(y, size, draw.top, draw.height);
    const Tap column = tap(draw.flip ? size - 1 - x : x, size, draw.left, draw.width);
    const Pixel *low = image + stride * size * row.low, *high = image + stride * size * row.high;
    const auto down = [&](int i) { return low[i] + row.share * (high[i] - low[i]); };
    Colour colour;
#pragma unroll
    for (int c = 0; c < kColours; ++c) {
      const float left = down(stride * column.low + c), right = down(stride * column.high + c);
      colour.c[c] = (left + column.share * (right - left)) * (1.0f / kWhite<Pixel>);
    }
    return colour;
  }

  __device__ void jitter(Colour& colour, int kind, float factor) const {
    const float own = colour.brightness();
    const float pivot = kind == kBrightness ? 0 : kind == kContrast ? mean_luma : own;
#pragma unroll
    for (int c = 0; c < kColours; ++c) colour.c[c] = blend(colour.c[c], pivot, factor);
  }

  __device__ float luma_before_contrast(int y, int x) const {
    Colour colour = sample(y, x);
    if (draw.jitter[0] != kContrast) {
      jitter(colour, int(draw.jitter[0]), draw.factor[0]);
      if (draw.jitter[1] != kContrast) jitter(colour, int(draw.jitter[1]), draw.factor[1]);
    }
    return colour.brightness();
  }

  __device__ Colour recoloured(int y, int x) const {
    Colour colour = sample(y, x);
#pragma unroll
    for (int i = 0; i < 3; ++i) jitter(colour, int(draw.jitter[i]), draw.factor[i]);
    if (draw.grey) jitter(colour, kSaturation, 0);
    return colour;
  }
};

// This thread's pixel of the tile at (top, left). Every thread of the block calls it.
template <class Pixel, int kColours>
__device__ Colour<kColours> blurred(const View<Pixel, kColours>& view, int top, int left,
                                    const float (&weights)[kBlurTaps], Shared<kColours>& shared) {
  __syncthreads();
  for (int i = threadIdx.x; i < kHaloTile * kHaloTile; i += kThreads) {
    const int last = view.size - 1 + kBlurRadius;  // only pixels outside the view read further
    const int y = min(top + i / kHaloTile - kBlurRadius, last);
    const int x = min(left + i % kHaloTile - kBlurRadius, last);
    shared.tile[i / kHaloTile][i % kHaloTile] =
        view.recoloured(reflect(y, view.size), reflect(x, view.size));
  }
  __syncthreads();
  Colour<kColours> sum = {};
#pragma unroll
  for (int i = 0; i < kBlurTaps; ++i)
#pragma unroll
    for (int j = 0; j < kBlurTaps; ++j) {
      const auto& colour = shared.tile[threadIdx.x / kTile + i][threadIdx.x % kTile + j];
#pragma unroll
      for (int c = 0; c < kColours; ++c) sum.c[c] += weights[i] * weights[j] * colour.c[c];
    }
  return sum;
}

template <class Pixel, int kColours, class T>
__global__ void __launch_bounds__(kThreads) augment_kernel(Params p, T* views) {
  Shared<kColours>& shared = *shared_memory<Shared<kColours>>();
  const int size = p.size, area = size * size, stride = kColours == 3 ? 3 : p.channels;
  const int number = blockIdx.x / (stride / kColours), first = blockIdx.x % (stride / kColours);
  T* out = views + int64_t{stride} * area * number + first;
  if (!in_bounds(p, number)) {  // the host cannot check without waiting for the device
    for (int i = threadIdx.x; i < kColours * area; i += kThreads)
      out[i * (stride / kColours)] = from_float<T>(NAN);
    return;
  }
  const Pixel* image = static_cast<const Pixel*>(p.pixels) + stride * area * p.index[number];
  View<Pixel, kColours> view = {image + first, p.draws[number], size, stride, 0};
  const float *scale = p.affine + first, *shift = scale + stride;

  float sum = 0;
  for (int i = threadIdx.x; i < area; i += kThreads)
    sum += view.luma_before_contrast(i / size, i % size);
  view.mean_luma = block_sum(sum, shared.scratch) / area;

  const bool blur = view.draw.sigma > 0;
  float weights[kBlurTaps];
  gaussian(blur ? view.draw.sigma : 1, weights);
  for (int top = 0; top < size; top += kTile)
    for (int left = 0; left < size; left += kTile) {
      const int y = top + threadIdx.x / kTile, x = left + threadIdx.x % kTile;
      const auto colour = blur ? blurred(view, top, left, weights, shared)
                               : view.recoloured(min(y, size - 1), min(x, size - 1));
      if (y >= size || x >= size) continue;
#pragma unroll
      for (int c = 0; c < kColours; ++c)
        out[stride * (y * size + x) + c] = from_float<T>(colour.c[c] * scale[c] + shift[c]);
    }
}

template <class Pixel, int kColours>
void make_views(const Params& p, const Arguments& args) {
  const Tensor& views = args.tensor("views");
  const int64_t blocks = p.views * (p.channels / kColours);
  dispatch_float(views.dtype, [&]<class T>() {
    launch(augment_kernel<Pixel, kColours, T>, blocks, kThreads, sizeof(Shared<kColours>), args, p,
           views.as<T>());
  });
}

DNC_KERNEL(augment) {
  const Params p = params(args);
  dispatch_pixels(p, [&]<class Pixel, int kColours>() { make_views<Pixel, kColours>(p, args); });
}

}  // namespace
}  // namespace dnc::augment
