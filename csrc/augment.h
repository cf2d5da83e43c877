// The parameters and the colour maths that both augmentation kernels share.
#pragma once

#include <cmath>

#include "arguments.h"

#ifdef __CUDACC__
#define DNC_AUGMENT_INLINE __host__ __device__ inline
#else
#define DNC_AUGMENT_INLINE inline
#endif

namespace dnc::augment {

enum Jitter { kBrightness, kContrast, kSaturation };
constexpr int kBlurRadius = 2;
constexpr int kBlurTaps = 2 * kBlurRadius + 1;

// One view's random choices: a row of `draws`, as in dnc_ext/ops/augment.py.
struct Draw {
  float top, left, height, width;  // the crop, in whole pixels
  float flip, grey;                // 0 or 1
  float sigma;                     // of the blur; 0 for none
  float jitter[3];                 // which Jitter comes first, second and third
  float factor[3];                 // and its strength
};

// The kernels work on kColours channels at a time. Three channels are red, green and blue. Of any
// other count each is a grey image of its own, so that no jitter mixes a sensor's bands.
struct Params {
  const void* pixels;    // (images, size, size, channels), uint8 or int16
  const int64_t* index;  // (views)
  const Draw* draws;     // (views)
  const float* affine;   // (2, channels): a view is colour·affine[0] + affine[1]
  int64_t images, views;
  int size, channels;
  bool deep;  // whether the pixels are int16
};

template <class Pixel>
constexpr int kWhite = sizeof(Pixel) == 1 ? 255 : 32767;

// "pixels" holds the images' bytes, so a deep image has two for each channel.
inline Params params(const Arguments& args) {
  const Tensor &pixels = args.tensor("pixels"), &draws = args.tensor("draws");
  const int64_t views = args.tensor("index").size(0), size = pixels.size(1);
  const int64_t channels = args.tensor("affine").size(1);
  const bool deep = args.integer("deep");
  require(pixels.size(2) == size, "images must be square");
  require(pixels.size(3) == channels * (1 + deep), "each channel needs one scale and shift");
  require(size > kBlurRadius && size <= 16384, "images must be 3 to 16,384 pixels wide");
  require(size * size * channels < (1L << 31), "an image must have fewer than 2^31 values");
  require(draws.size(0) == views && draws.size(1) * sizeof(float) == sizeof(Draw),
          "each view needs one draw");
  return {.pixels = pixels.as<uint8_t>(),
          .index = args.tensor("index").as<int64_t>(),
          .draws = reinterpret_cast<const Draw*>(draws.as<float>()),
          .affine = args.tensor("affine").as<float>(),
          .images = pixels.size(0),
          .views = views,
          .size = static_cast<int>(size),
          .channels = static_cast<int>(channels),
          .deep = deep};
}

// Calls run.template operator()<Pixel, kColours>().
template <class Run>
void dispatch_pixels(const Params& p, const Run& run) {
  if (p.deep && p.channels == 3)
    run.template operator()<int16_t, 3>();
  else if (p.deep)
    run.template operator()<int16_t, 1>();
  else if (p.channels == 3)
    run.template operator()<uint8_t, 3>();
  else
    run.template operator()<uint8_t, 1>();
}

DNC_AUGMENT_INLINE bool in_bounds(const Params& p, int64_t view) {
  const Draw& d = p.draws[view];
  return p.index[view] >= 0 && p.index[view] < p.images && d.top >= 0 && d.left >= 0 &&
         d.height >= 1 && d.width >= 1 && d.top + d.height <= p.size && d.left + d.width <= p.size;
}

// Bilinear sampling along one axis: source[low] + share·(source[high] − source[low]).
struct Tap {
  int low, high;
  float share;
};

// Output position `at` of `size`, over the crop [start, start + length).
DNC_AUGMENT_INLINE Tap tap(int at, int size, float start, float length) {
  const float centre = (at + 0.5f) * (length / size) - 0.5f, x = centre > 0 ? centre : 0;
  const int step = static_cast<int>(x), low = static_cast<int>(start) + step;
  return {low, step + 1 < length ? low + 1 : low, x - step};
}

DNC_AUGMENT_INLINE float luma(float r, float g, float b) {
  return 0.2989f * r + 0.587f * g + 0.114f * b;
}

// Every jitter scales a colour's distance from a pivot: black, the view's mean luma, or its own.
DNC_AUGMENT_INLINE float blend(float value, float pivot, float factor) {
  const float mixed = pivot + factor * (value - pivot), floored = mixed > 0 ? mixed : 0;
  return floored < 1 ? floored : 1;
}

DNC_AUGMENT_INLINE int reflect(int at, int size) {
  return at < 0 ? -at : at >= size ? 2 * size - 2 - at : at;
}

DNC_AUGMENT_INLINE void gaussian(float sigma, float (&weights)[kBlurTaps]) {
  float sum = 0;
  for (int t = 0; t < kBlurTaps; ++t) {
    const float z = (t - kBlurRadius) / sigma;
    sum += weights[t] = expf(-0.5f * z * z);
  }
  for (float& weight : weights) weight /= sum;
}

}  // namespace dnc::augment
