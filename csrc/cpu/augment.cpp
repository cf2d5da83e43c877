// A thread makes one view at a time, in colour planes that stay in its cache. Each stage is
// a plain loop over a plane, which the compiler vectorises.
#include "augment.h"

#include <algorithm>
#include <vector>

namespace dnc::augment {
namespace {

template <class Pixel, int kColours>
class Canvas {
 public:
  Canvas(int size, int channels)
      : size_(size),
        channels_(channels),
        area_(int64_t{size} * size),
        planes_((kColours + 1) * area_),
        row_(3 * size),
        taps_(size) {}

  // Blends two source rows as they lie, interleaved, and then picks each pixel's two columns.
  void crop(const Pixel* image, const Draw& d) {
    for (int x = 0; x < size_; ++x)
      taps_[x] = tap(d.flip ? size_ - 1 - x : x, size_, d.left, d.width);
    const int begin = kColours * d.left, end = kColours * (d.left + d.width);
    float* __restrict row = row_.data();
    for (int64_t y = 0; y < size_; ++y) {
      const Tap t = tap(y, size_, d.top, d.height);
      const int64_t line = int64_t{stride()} * size_;
      const Pixel *low = image + line * t.low, *high = image + line * t.high;
      for (int i = begin; i < end; ++i) {
        const int at = i * (stride() / kColours);
        row[i] = (low[at] + t.share * (high[at] - low[at])) / kWhite<Pixel>;
      }
      for (int x = 0; x < size_; ++x) {
        const Tap column = taps_[x];
        const float *left = row + kColours * column.low, *right = row + kColours * column.high;
        for (int c = 0; c < kColours; ++c)
          plane(c)[y * size_ + x] = left[c] + column.share * (right[c] - left[c]);
      }
    }
  }

  void jitter(Jitter kind, float factor) {
    float *r = plane(0), *g = plane(1 % kColours), *b = plane(2 % kColours);
    const float fixed = kind == kContrast ? mean_luma() : 0, own = kind == kSaturation;
#pragma omp simd
    for (int64_t i = 0; i < area_; ++i) {
      const float pivot = fixed + own * (kColours == 3 ? luma(r[i], g[i], b[i]) : r[i]);
      r[i] = blend(r[i], pivot, factor);
      if constexpr (kColours == 3) {
        g[i] = blend(g[i], pivot, factor);
        b[i] = blend(b[i], pivot, factor);
      }
    }
  }

  void blur(float sigma) {
    float weights[kBlurTaps];
    gaussian(sigma, weights);
    float* padded = row_.data() + kBlurRadius;
    for (int c = 0; c < kColours; ++c) {
      std::copy_n(plane(c), area_, plane(kColours));
      for (int y = 0; y < size_; ++y) {
        const float* rows[kBlurTaps];
        for (int t = 0; t < kBlurTaps; ++t)
          rows[t] = plane(kColours) + int64_t{size_} * reflect(y + t - kBlurRadius, size_);
        convolve(rows, weights, padded);
        for (int t = 1; t <= kBlurRadius; ++t) {
          padded[-t] = padded[t];
          padded[size_ - 1 + t] = padded[size_ - 1 - t];
        }
        for (int t = 0; t < kBlurTaps; ++t) rows[t] = padded + t - kBlurRadius;
        convolve(rows, weights, plane(c) + int64_t{size_} * y);
      }
    }
  }

  void write(const float* __restrict affine, float* __restrict view) {
    const float* planes[3] = {plane(0), plane(1 % kColours), plane(2 % kColours)};
    for (int64_t i = 0; i < area_; ++i)
      for (int c = 0; c < kColours; ++c)
        view[stride() * i + c] = planes[c][i] * affine[c] + affine[stride() + c];
  }

 private:
  float* plane(int c) { return planes_.data() + c * area_; }

  int stride() const { return kColours == 3 ? 3 : channels_; }

  float mean_luma() {
    const float *r = plane(0), *g = plane(1 % kColours), *b = plane(2 % kColours);
    double sum = 0;
#pragma omp simd reduction(+ : sum)
    for (int64_t i = 0; i < area_; ++i) sum += kColours == 3 ? luma(r[i], g[i], b[i]) : r[i];
    return sum / area_;
  }

  void convolve(const float* const* rows, const float* weights, float* __restrict out) const {
    for (int x = 0; x < size_; ++x) {
      float sum = 0;
      for (int t = 0; t < kBlurTaps; ++t) sum += weights[t] * rows[t][x];
      out[x] = sum;
    }
  }

  const int size_, channels_;
  const int64_t area_;
  std::vector<float> planes_;  // the colours, and one for the blur
  std::vector<float> row_;
  std::vector<Tap> taps_;
};

template <class Pixel, int kColours>
void make_views(const Params& p, float* views, [[maybe_unused]] int threads) {
  const Pixel* pixels = static_cast<const Pixel*>(p.pixels);
  const int64_t values = int64_t{p.channels} * p.size * p.size;
#pragma omp parallel num_threads(threads)
  {
    Canvas<Pixel, kColours> canvas(p.size, p.channels);
#pragma omp for schedule(dynamic)
    for (int64_t v = 0; v < p.views; ++v)
      for (int c = 0; c < p.channels; c += kColours) {
        const Draw& d = p.draws[v];
        canvas.crop(pixels + p.index[v] * values + c, d);
        for (int i = 0; i < 3; ++i) canvas.jitter(Jitter(int(d.jitter[i])), d.factor[i]);
        if (d.grey) canvas.jitter(kSaturation, 0);
        if (d.sigma > 0) canvas.blur(d.sigma);
        canvas.write(p.affine + c, views + v * values + c);
      }
  }
}

DNC_KERNEL(augment) {
  const Params p = params(args);
  float* views = args.tensor("views").as<float>();
  for (int64_t v = 0; v < p.views; ++v) require(in_bounds(p, v), "a view lies outside the images");
  dispatch_pixels(
      p, [&]<class Pixel, int kColours>() { make_views<Pixel, kColours>(p, views, args.threads); });
}

}  // namespace
}  // namespace dnc::augment
