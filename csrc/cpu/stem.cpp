// A frozen stem's convolution and its signed pooling (see norm.h), with no map between them.
//
// The kernel_h input rows under an output row are interleaved into a strip (x, kernel_h, channel).
// Each output pixel's patch is then one contiguous run of the strip, so the row is a single matrix
// product with no im2col. Only the few rows under the pooling window are ever held.
#include <cmath>
#include <vector>

#include "arguments.h"
#include "panel.h"

namespace dnc::cpu {
namespace {

struct Stem {
  const float* x;        // (batch, in_h, in_w, in_channels)
  const float* weights;  // (panels, kernel_w, kernel_h, in_channels, kPanel), times the signs
  const float* signs;    // (panels · kPanel)
  float* y;              // (batch, out_h, out_w, channels)
  int64_t in_h, in_w, in_channels, kernel_h, kernel_w, stride_h, stride_w, pad_h, pad_w;
  int64_t conv_h, conv_w, out_h, out_w, channels, window, window_stride, window_pad;

  int64_t column() const { return kernel_h * in_channels; }  // one x of the strip
  int64_t depth() const { return kernel_w * column(); }
  int64_t width() const { return round_up(channels, kPanel<float>); }
  int64_t strip_size() const { return round_up((in_w + 2 * pad_w) * column(), kPanel<float>); }
  int64_t row_size() const { return conv_w * width(); }

  // `strip` comes with zeros in its padding columns.
  void convolve_row(const float* image, int64_t row, float* __restrict strip, float* out) const {
    for (int64_t i = 0; i < kernel_h; ++i) {
      const int64_t source = row * stride_h - pad_h + i;
      const bool inside = source >= 0 && source < in_h;
      for (int64_t c = 0; c < in_channels; ++c) {
        float* to = strip + pad_w * column() + i * in_channels + c;
        for (int64_t at = 0; at < in_w; ++at)
          to[at * column()] = inside ? image[(source * in_w + at) * in_channels + c] : 0;
      }
    }
    for (int64_t c = 0; c < channels; c += kPanel<float>)
      multiply<float>({strip, stride_w * column(), 1}, weights + c * depth(), conv_w, depth(),
                      out + c, width(), false);
  }

  // Row r of the convolution lies at r % window in `ring`. This overwrites `tallest`.
  void pool_row(const float* ring, int64_t first, int64_t end, float* tallest, float* out) const {
    std::copy_n(ring + first % window * row_size(), row_size(), tallest);
    for (int64_t r = first + 1; r < end; ++r) {
      const float* row = ring + r % window * row_size();
      for (int64_t i = 0; i < row_size(); i += kLanes<float>)
        store(tallest + i, larger(load(tallest + i), load(row + i)));
    }
    for (int64_t at = 0; at < out_w; ++at) {
      const int64_t left = at * window_stride - window_pad;
      for (int64_t c = 0; c < channels; c += kLanes<float>) {
        Vec<float> best = broadcast(-INFINITY);
        for (int64_t j = std::max<int64_t>(left, 0); j < std::min(left + window, conv_w); ++j)
          best = larger(best, load(tallest + j * width() + c));
        store(out + at * channels + c, best * load(signs + c), channels - c);
      }
    }
  }

  void run(int64_t image, float* scratch) const {
    float *strip = scratch, *tallest = strip + strip_size(), *ring = tallest + row_size();
    std::fill_n(strip, strip_size(), 0.0f);
    for (int64_t row = 0, done = 0; row < out_h; ++row) {
      const int64_t top = row * window_stride - window_pad, end = std::min(top + window, conv_h);
      for (; done < end; ++done)
        convolve_row(x + image * in_h * in_w * in_channels, done, strip,
                     ring + done % window * row_size());
      pool_row(ring, std::max<int64_t>(top, 0), end, tallest,
               y + (image * out_h + row) * out_w * channels);
    }
  }

  static Vec<float> larger(Vec<float> a, Vec<float> b) { return (b > a) | (b != b) ? b : a; }
};

DNC_KERNEL(pooled_stem) {
  const Tensor &x = args.tensor("x"), &kernel = args.tensor("filters"), &y = args.tensor("y");
  const auto &stride = args.integers("stride"), &padding = args.integers("padding");
  const auto &size = args.integers("conv_size"), &window = args.integers("window");
  Stem s = {.x = x.as<float>(),
            .y = y.as<float>(),
            .in_h = x.size(1),
            .in_w = x.size(2),
            .in_channels = x.size(3),
            .kernel_h = kernel.size(2),
            .kernel_w = kernel.size(1),
            .stride_h = stride.at(0),
            .stride_w = stride.at(1),
            .pad_h = padding.at(0),
            .pad_w = padding.at(1),
            .conv_h = size.at(0),
            .conv_w = size.at(1),
            .out_h = y.size(1),
            .out_w = y.size(2),
            .channels = y.size(3),
            .window = window.at(0),
            .window_stride = window.at(1),
            .window_pad = window.at(2)};
  const float *filters = kernel.as<float>(), *scale = args.tensor("weight").as<float>();
  constexpr int kWide = kPanel<float>;
  const int64_t packed = s.width() * s.depth();
  const int64_t scratch = s.strip_size() + (1 + s.window) * s.row_size();
  float* weights = workspace<float>(packed + args.threads * scratch);
  std::vector<float> signs(s.width());
  std::fill_n(weights, packed, 0.0f);
  for (int64_t c = 0; c < s.channels; ++c) {
    signs[c] = scale[c] < 0 ? -1 : 1;
    for (int64_t d = 0; d < s.depth(); ++d)
      weights[(c / kWide * s.depth() + d) * kWide + c % kWide] =
          signs[c] * filters[c * s.depth() + d];
  }
  s.weights = weights;
  s.signs = signs.data();
#pragma omp parallel for schedule(dynamic) num_threads(args.threads) firstprivate(s)
  for (int64_t image = 0; image < x.size(0); ++image)
    s.run(image, weights + packed + thread_number() * scratch);
}

}  // namespace
}  // namespace dnc::cpu
