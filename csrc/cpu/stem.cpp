// A frozen stem's convolution and its signed pooling (see norm.h), with no map between them.
//
// A band of input rows is padded and narrowed. An output pixel's patch is then kernel_h contiguous
// runs of the band, so a row is one matrix product with no im2col. Only the few rows under the
// pooling window are ever held.
#include <cmath>

#include "register_tile.h"

namespace dnc::cpu {
namespace {

constexpr int kWide = kPanel<float>, kStep = kLanes<float>;
constexpr int64_t kBand = 32;  // pooled rows in a task, at most

struct Shape {
  int64_t in_h, in_w, in_channels, kernel_h, kernel_w, stride_h, stride_w, pad_h, pad_w;
  int64_t conv_h, conv_w, out_h, out_w, channels, window, window_stride, window_pad;
};

template <class Product>
struct Stem : Shape {
  static constexpr int kPer = Product::kPerWord;
  using Value = std::conditional_t<kPer == 1, float, uint16_t>;

  int64_t run = kernel_w * in_channels, words = ceil_div(run, kPer);  // of a patch's row
  int64_t width = round_up(channels, kWide), padded_w = round_up(conv_w, 2);
  int64_t pitch = round_up((padded_w * stride_w + kernel_w) * in_channels + 1, kWide);  // values
  int64_t bands = ceil_div(out_h, kBand), band = ceil_div(out_h, bands);
  int64_t panel_size = (1 + kernel_h * words) * kWide, row_size = padded_w * width;
  int64_t band_size = ((band * window_stride + window) * stride_h + kernel_h) * pitch / kPer;

  // kernels (kernel_h, run, channels) become panels of their units, then (kernel_h, words, kWide).
  // Filters and units both take the sign of the channel's `scale`.
  void pack(const float* kernels, const float* scale, float* filters) const {
    for (int64_t c = 0; c < width; c += kStep) {
      const auto tap = [&](int64_t i, int64_t d) {
        return load(kernels + (i * run + d) * channels + c, d < run ? channels - c : 0);
      };
      Floats units = {};
      for (int64_t d = 0; d < kernel_h * run; ++d)
        units += tap(d / run, d % run) * tap(d / run, d % run);
      for (int lane = 0; lane < kStep; ++lane) units[lane] = Product::unit(units[lane]);
      units = load(scale + c, channels - c) < 0 ? -units : units;
      float* to = filters + c / kWide * panel_size + c % kWide;
      store(to, units);
      for (int64_t i = 0; i < kernel_h; ++i) {
        for (int64_t d = 0; d < run; d += kPer) {
          const auto value = [&](int j) { return tap(i, d + j) / units; };
          store(to += kWide, word_of<Product>(value, broadcast(1.f)));
        }
      }
    }
  }

  // Integers get one unit for a band, so large that no patch is longer than Int16::kLength.
  float unit_of(const float* values, int64_t count) const {
    if constexpr (!Product::kScaled) return 1;
    Words most = {};  // as bits, so that NaN is the largest
    for (int64_t at = 0; at < count; at += kStep) {
      const Words size = bits_of(load(values + at, count - at)) & 0x7fffffff;
      most = size > most ? size : most;
    }
    for (int lane = 1; lane < kStep; ++lane) most[0] = std::max<uint32_t>(most[0], most[lane]);
    return Product::unit(floats_of(most)[0] * floats_of(most)[0] * kernel_h * run);
  }

  // Copies the image's rows from `top` to `end`, with their padding. Returns the unit.
  float fill(const float* image, int64_t top, int64_t end, Value* rows) const {
    const int64_t first = std::clamp<int64_t>(top, 0, in_h), last = std::clamp(end, first, in_h);
    const int64_t line = in_w * in_channels, left = pad_w * in_channels;
    const int64_t count = std::min(line, pitch - left);
    const float unit = unit_of(image + first * line, (last - first) * line);
    std::fill_n(rows, (end - top) * pitch, Value{});
    for (int64_t y = first; y < last; ++y) {
      Value* const to = rows + (y - top) * pitch + left;
      for_vectors<float>(
          count, DNC_VECTOR_BODY(at, n) {
            const Floats values = load(image + y * line + at, n);
            if constexpr (kPer == 1) {
              store(to + at, values, n);
            } else {
              typedef uint16_t Halves __attribute__((vector_size(kVectorBytes / 2)));
              const Words fields = Product::field(0, values, broadcast(1 / unit));
              const Halves halves = __builtin_convertvector(fields, Halves);
              std::memcpy(to + at, &halves, std::min<size_t>(2 * n, sizeof halves));
            }
          });
    }
    return unit;
  }

  // out (padded_w, width), from the kernel_h rows from `rows` on.
  __attribute__((noinline)) void convolve_row(const Value* rows, const float* filters,
                                              float* out) const {
    const int64_t step = stride_w * in_channels;
    const int64_t panel_step = panel_size, out_step = width;
    for (int64_t c = 0; c < width; c += kMostPanels * kWide, filters += kMostPanels * panel_step) {
      for (int64_t x = 0; x < padded_w; x += kRows) {
        with_tile<Product>(
            padded_w - x, width - c, [&]<class Tile>(Tile tile) __attribute__((always_inline)) {
              const float* b = filters + kWide;
              for (int64_t i = 0; i < kernel_h; ++i) {
                const Value* a = rows + i * pitch + x * step;
                for (const float* end = b + words * kWide; b < end; b += kWide, a += kPer) {
                  tile.add(a, step, b, panel_step);
                }
              }
              DNC_UNROLL for (int r = 0; r < Tile::kCount; ++r) {
                DNC_UNROLL for (int v = 0; v < Tile::kVectors; ++v) {
                  store(out + (x + r) * out_step + c + v * kStep, tile.sum(r, v));
                }
              }
            });
      }
    }
  }

  // Row r of the convolution lies at r % window in `ring`. This overwrites `tallest`.
  void pool_row(const float* ring, int64_t first, int64_t end, const float* filters, float unit,
                float* tallest, float* out) const {
    const float* sofar = ring + first % window * row_size;
    for (int64_t r = first + 1; r < end; ++r, sofar = tallest) {
      const float* row = ring + r % window * row_size;
      for (int64_t i = 0, size = row_size; i < size; i += kStep) {
        store(tallest + i, larger(load(sofar + i), load(row + i)));
      }
    }
    for (int64_t at = 0; at < out_w; ++at, out += channels) {
      const int64_t left = at * window_stride - window_pad, right = std::min(left + window, conv_w);
      const float* const from = sofar + std::max<int64_t>(left, 0) * width;
      const float* const to = sofar + right * width;
      for_vectors<float>(
          channels, DNC_VECTOR_BODY(c, n) {
            Floats best = load(from + c);
            for (const float* pixel = from + width; pixel < to; pixel += width)
              best = larger(best, load(pixel + c));
            store(out + c, best * load(filters + c / kWide * panel_size + c % kWide) * unit, n);
          });
    }
  }

  static DNC_INLINE Floats larger(Floats a, Floats b) {  // keeps a NaN
    const Floats most = b > a ? b : a;
    return b != b ? b : most;
  }

  void operator()(const Arguments& args) const {
    const float* const x = args.tensor("x").as<float>();
    float* const y = args.tensor("y").as<float>();
    const int64_t packed = width / kWide * panel_size,
                  scratch = band_size + (1 + window) * row_size;
    float* const filters = workspace<float>(packed + args.threads * scratch);
    pack(args.tensor("filters").as<float>(), args.tensor("weight").as<float>(), filters);
    parallel_for(args.tensor("x").size(0) * bands, args.threads, [&](int64_t task, int thread) {
      const int64_t image = task / bands, first = task % bands * band,
                    last = std::min(first + band, out_h);
      float *const tallest = filters + packed + thread * scratch, *const ring = tallest + row_size;
      Value* const rows = reinterpret_cast<Value*>(ring + window * row_size);
      const auto above = [&](int64_t row) {
        return std::max<int64_t>(row * window_stride - window_pad, 0);
      };
      const auto below = [&](int64_t row) {
        return std::min(row * window_stride - window_pad + window, conv_h);
      };
      const float unit =
          fill(x + image * in_h * in_w * in_channels, above(first) * stride_h - pad_h,
               (below(last - 1) - 1) * stride_h - pad_h + kernel_h, rows);
      for (int64_t row = first, done = above(first); row < last; ++row) {
        for (; done < below(row); ++done) {
          convolve_row(rows + (done - above(first)) * stride_h * pitch, filters,
                       ring + done % window * row_size);
        }
        pool_row(ring, above(row), below(row), filters, unit, tallest,
                 y + (image * out_h + row) * out_w * channels);
      }
    });
  }
};

DNC_KERNEL(pooled_stem) {
  const Tensor &x = args.tensor("x"), &kernel = args.tensor("filters"), &y = args.tensor("y");
  const auto &stride = args.integers("stride"), &padding = args.integers("padding");
  const auto &size = args.integers("conv_size"), &window = args.integers("window");
  const Shape shape{.in_h = x.size(1),
                    .in_w = x.size(2),
                    .in_channels = x.size(3),
                    .kernel_h = kernel.size(0),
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
  with_product(args.integer("product"), [&]<class Product>() { Stem<Product>{shape}(args); });
}

}  // namespace
}  // namespace dnc::cpu
