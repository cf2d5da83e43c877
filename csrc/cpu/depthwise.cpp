// Depthwise convolution of any size, stride and dilation, with a lane per channel.
//
// A band of rows of one panel of channels is copied, with its padding, into a small plane. All
// three passes are then one branch-free correlation: Y is X with K; dX is dY, spread out by the
// stride, with K flipped; and dK is X with dY, stride and dilation trading places.
#include "conv_params.h"
#include "panel.h"

namespace dnc::cpu {
namespace {

constexpr int64_t kWide = kPanel<float>;
constexpr int kRun = 7;  // outputs per register tile; ImageNet's maps are 7, 14, 28 and 56 wide
constexpr int64_t kBand = 14;  // rows per task

struct Extent {
  int64_t h, w;
  int64_t area() const { return h * w; }
};

// The plane that `out` outputs of a correlation read.
Extent reach(Extent out, Extent kernel, Extent stride, Extent dilation) {
  return {(out.h - 1) * stride.h + (kernel.h - 1) * dilation.h + 1,
          (out.w - 1) * stride.w + (kernel.w - 1) * dilation.w + 1};
}

// Rows outside [first, last) hold only padding, and need no arithmetic.
struct Plane {
  const float* data;
  int64_t pitch, first, last;

  Plane from_row(int64_t row) const {
    return {data + row * pitch * kWide, pitch, first - row, last - row};
  }
};

// Fills plane (size, panel) from an image whose pixel (0, 0) lies at `origin` of the plane, and
// whose pixels lie `spacing` apart. The rest is zero; without `clear`, it is so from the last fill.
Plane fill_plane(const float* image, Extent image_size, int64_t channels, int64_t count,
                 Extent origin, Extent spacing, Extent size, bool clear, float* plane) {
  if (clear) std::fill_n(plane, size.area() * kWide, 0.f);
  const auto begin = [](int64_t origin, int64_t step) {
    return origin < 0 ? ceil_div(-origin, step) : 0;
  };
  for (int64_t y = begin(origin.h, spacing.h), i = origin.h + y * spacing.h;
       y < image_size.h && i < size.h; ++y, i += spacing.h) {
    for (int64_t x = begin(origin.w, spacing.w), j = origin.w + x * spacing.w;
         x < image_size.w && j < size.w; ++x, j += spacing.w) {
      read_panel(image + (y * image_size.w + x) * channels, count,
                 plane + (i * size.w + j) * kWide);
    }
  }
  return {plane, size.w, origin.h, origin.h + (image_size.h - 1) * spacing.h + 1};
}

// Keeps an update where it is written. GCC otherwise gathers each sum's multiply-adds into one
// chain, which waits on their latency and spills.
DNC_INLINE void pin([[maybe_unused]] Vec<float>& sum) {
#if (DNC_VECTOR_BYTES == 32 && defined(__AVX2__)) || defined(__AVX512VL__)
  asm volatile("" : "+v"(sum));
#endif
}

// sums = one vector of channels of kCount outputs in a row, `step` floats apart in the plane.
template <int kCount>
DNC_INLINE void correlate_run(const float* plane, int64_t step, Extent tap_step,
                              const float* weights, Extent kernel, Vec<float> (&sums)[kCount]) {
  for (int64_t i = 0; i < kernel.h; ++i, plane += tap_step.h) {
    for (int64_t j = 0; j < kernel.w; ++j, weights += kWide) {
      const Vec<float> tap = load(weights);
      DNC_UNROLL for (int r = 0; r < kCount; ++r) {
        sums[r] += tap * load(plane + j * tap_step.w + r * step);
      }
    }
  }
}

// The same without stride or dilation, for a kernel whose width is a multiple of seven.
// Neighbouring outputs read the same inputs, so with seven taps in registers, 20 loads feed 49
// multiply-adds.
template <int kCount>
DNC_INLINE void slide_run(const float* plane, int64_t row_step, const float* weights, Extent kernel,
                          Vec<float> (&sums)[kCount]) {
  const float* const end = weights + kernel.area() * kWide;
  const int64_t row = kernel.w * kWide;
  for (int64_t j = 0; weights < end; weights += kRun * kWide) {
    Vec<float> taps[kRun];
    DNC_UNROLL for (int t = 0; t < kRun; ++t) pin(taps[t] = load(weights + t * kWide));
    DNC_UNROLL for (int at = 0; at < kCount + kRun - 1; ++at) {
      const Vec<float> input = load(plane + at * kWide);
      DNC_UNROLL for (int r = 0; r < kCount; ++r) {
        if (at >= r && at - r < kRun) pin(sums[r] += taps[at - r] * input);
      }
    }
    j += kRun * kWide;
    plane += kRun * kWide + (j == row ? row_step - row : 0);
    j = j == row ? 0 : j;
  }
}

// A panel's pixels are too far apart for the hardware to fetch ahead. So each panel's task fetches
// its share of the next band, in address order and a little at a time, while it computes.
class Lookahead {
 public:
  Lookahead(const float* band, int64_t floats, int64_t c0, int64_t channels)
      : next_(reinterpret_cast<uintptr_t>(band) +
              sizeof(float) * (floats + floats / channels * c0)),
        end_(next_ + sizeof(float) * floats / channels * kWide) {}

  DNC_INLINE void advance(int64_t pixels) {
    const uintptr_t stop = std::min<uintptr_t>(end_, next_ + pixels * kWide * sizeof(float));
    for (; next_ < stop; next_ += 64) __builtin_prefetch(reinterpret_cast<void*>(next_), 0, 2);
  }

 private:
  uintptr_t next_, end_;  // may lie past the tensor, which a prefetch allows
};

// out[y·size.w + x] = base + Σ weights[i, j]·plane[y·stride + i·dilation, x·stride + j·dilation].
struct Output {
  float* data;
  Extent size;
  int64_t step, count;  // floats between pixels; channels to write
  const float* base;    // a panel of bias, or null to add to what is there
};

// `between` runs before each register tile.
template <class Between>
void correlate(const Plane& plane, const float* all_weights, Extent whole_kernel, Extent stride,
               Extent dilation, const Output& out, Between between) {
  const Extent tap_step{dilation.h * plane.pitch * kWide, dilation.w * kWide};
  const bool slides = stride.w == 1 && dilation.w == 1 && whole_kernel.w % kRun == 0;
  const int64_t step = out.step, count = out.count;
  for (int64_t y = 0; y < out.size.h; ++y) {
    const auto taps_above = [&](int64_t row) {
      const int64_t rows = std::max<int64_t>(row - y * stride.h, 0);
      return std::min(dilation.h == 1 ? rows : ceil_div(rows, dilation.h), whole_kernel.h);
    };
    const int64_t skipped = taps_above(plane.first);
    const Extent kernel{taps_above(plane.last) - skipped, whole_kernel.w};
    const float* weights = all_weights + skipped * kernel.w * kWide;
    const float* row = plane.from_row(y * stride.h + skipped * dilation.h).data;
    for (int64_t x = 0; x < out.size.w; x += kRun) {
      const float* from = row + x * stride.w * kWide;
      float* to = out.data + (y * out.size.w + x) * step;
      between();
      with_constant<kRun>(out.size.w - x, [&]<int kCount>() __attribute__((always_inline)) {
        DNC_UNROLL for (int r = 0; r < kCount; ++r) __builtin_prefetch(to + (r + kCount) * step, 1);
        _Pragma("GCC unroll 1") for (int at = 0; at < kWide; at += kLanes<float>) {
          Vec<float> sums[kCount];
          DNC_UNROLL for (int r = 0; r < kCount; ++r) {
            sums[r] = load((out.base ? out.base : to + r * step) + at);
          }
          if (slides) {
            slide_run(from + at, tap_step.h, weights + at, kernel, sums);
          } else {
            correlate_run(from + at, stride.w * kWide, tap_step, weights + at, kernel, sums);
          }
          DNC_UNROLL for (int r = 0; r < kCount; ++r)
              store(to + r * step + at, sums[r], count - at);
        }
      });
    }
  }
}

// What both passes share: the geometry as extents, and A and K by panel.
struct Layer {
  const ConvParams<float>& p;
  const Extent in{p.in_h, p.in_w}, out{p.out_h, p.out_w}, kernel{p.kernel_h, p.kernel_w};
  const Extent stride{p.stride_h, p.stride_w}, dilation{p.dilation_h, p.dilation_w};
  const int64_t channels = p.in_channels, panels = ceil_div(channels, kWide);
  const int64_t x_floats = reach({kBand, out.w}, kernel, stride, dilation).area() * kWide;
  float *coefficients = nullptr, *filters = nullptr;  // (panel, m or taps, lane)

  // Returns `extra` floats of workspace.
  float* allocate(int64_t extra) {
    require(p.groups == channels && p.out_channels == channels, "one filter per channel is needed");
    coefficients = workspace<float>(panels * (p.num_atoms + p.taps) * kWide + extra);
    filters = coefficients + panels * p.num_atoms * kWide;
    return filters + panels * p.taps * kWide;
  }

  void compose(int64_t panel, bool flipped) const {
    const int m = p.num_atoms;
    float* a = coefficients + panel * m * kWide;
    transpose_panel(p.coefficients + panel * kWide * m, m, channels - panel * kWide, m, a, kWide);
    const Scalars<float> atoms{p.atoms + (flipped ? p.taps - 1 : 0), flipped ? -1 : 1, p.taps};
    multiply(atoms, a, p.taps, m, filters + panel * p.taps * kWide, kWide, false);
  }

  // Copies the part of X under `rows` output rows from `top`.
  Plane fill_x(int64_t image, int64_t top, int64_t rows, int64_t c0, bool fresh,
               float* plane) const {
    const Extent size = reach({rows, out.w}, kernel, stride, dilation);
    return fill_plane(p.x + image * in.area() * channels + c0, in, channels, channels - c0,
                      {p.pad_h - top * stride.h, p.pad_w}, {1, 1}, size, fresh, plane);
  }

  Lookahead after(const float* tensor, Extent size, int64_t image, int64_t top, int64_t rows,
                  int64_t c0) const {
    const int64_t row = size.w * channels;
    return {tensor + (image * size.h + std::min(top, size.h)) * row, rows * row, c0, channels};
  }

  // Shares (image, band, panel) among the threads, the same way at every call. The body's last
  // argument says whether its band lies elsewhere in the image than the thread's previous one.
  template <class Body>
  void for_each_band(int64_t height, Body body) const {
    const int64_t bands = ceil_div(height, kBand);
    int64_t held = -1;
#pragma omp for schedule(static)
    for (int64_t task = 0; task < p.batch * bands * panels; ++task) {
      const int64_t top = task / panels % bands * kBand;
      body(task / (panels * bands), top, std::min(kBand, height - top), task % panels * kWide,
           top != held);
      held = top;
    }
  }
};

}  // namespace

DNC_KERNEL(depthwise_forward) {
  const ForwardParams<float> p(args);
  Layer l{p};
  float* const planes = l.allocate(args.threads * l.x_floats);
#pragma omp parallel num_threads(args.threads)
  {
#pragma omp for
    for (int64_t panel = 0; panel < l.panels; ++panel) l.compose(panel, false);

    float* const plane = planes + thread_number() * l.x_floats;
    l.for_each_band(l.out.h, [&](int64_t image, int64_t top, int64_t rows, int64_t c0, bool fresh) {
      float bias[kWide];
      read_panel(p.bias ? p.bias + c0 : nullptr, l.channels - c0, bias);
      Lookahead next = l.after(p.x, l.in, image, top * l.stride.h, rows * l.stride.h, c0);
      float* y = p.y + (image * l.out.h + top) * l.out.w * l.channels + c0;
      correlate(l.fill_x(image, top, rows, c0, fresh, plane), l.filters + c0 * p.taps, l.kernel,
                l.stride, l.dilation, {y, {rows, l.out.w}, l.channels, l.channels - c0, bias},
                [&] { next.advance(kRun * l.stride.area()); });
    });
  }
}

DNC_KERNEL(depthwise_backward) {
  const BackwardParams<float> p(args);
  Layer l{p};
  const Extent one{1, 1}, halo = reach(one, l.kernel, one, l.dilation);
  const int64_t dy_floats =
      std::max(reach({kBand, l.in.w}, l.kernel, one, l.dilation).area(), kBand * l.out.w) * kWide;
  const int64_t dk_floats = l.panels * p.taps * kWide;
  const int64_t per_thread = l.x_floats + dy_floats + dk_floats;
  float* const memory = l.allocate(args.threads * per_thread);
  const AtomGradient<float> grad_atoms(p.grad_atoms, int64_t{p.num_atoms} * p.taps, args.threads);

#pragma omp parallel num_threads(args.threads)
  {
#pragma omp for
    for (int64_t panel = 0; panel < l.panels; ++panel) l.compose(panel, true);

    float* const x = memory + thread_number() * per_thread;
    float *const dy = x + l.x_floats, *const dk = dy + dy_floats;
    const auto fill_dy = [&](int64_t image, int64_t c0, Extent origin, Extent step, Extent size,
                             bool fresh) {
      return fill_plane(p.grad_y + image * l.out.area() * l.channels + c0, l.out, l.channels,
                        l.channels - c0, origin, step, size, fresh, dy);
    };
    if (p.grad_x) {
      l.for_each_band(l.in.h, [&](int64_t image, int64_t top, int64_t rows, int64_t c0,
                                  bool fresh) {
        static constexpr float kZeros[kWide] = {};
        const Extent size = reach({rows, l.in.w}, l.kernel, one, l.dilation);
        const Plane spread = fill_dy(image, c0, {halo.h - 1 - p.pad_h - top, halo.w - 1 - p.pad_w},
                                     l.stride, size, fresh);
        Lookahead next =
            l.after(p.grad_y, l.out, image, top / l.stride.h, ceil_div(rows, l.stride.h), c0);
        float* dx = p.grad_x + (image * l.in.h + top) * l.in.w * l.channels + c0;
        correlate(spread, l.filters + c0 * p.taps, l.kernel, one, l.dilation,
                  {dx, {rows, l.in.w}, l.channels, l.channels - c0, kZeros},
                  [&] { next.advance(kRun); });
      });
    }
    if (p.grad_atoms) {
      std::fill_n(dk, dk_floats, 0.f);
      l.for_each_band(
          l.out.h, [&](int64_t image, int64_t top, int64_t rows, int64_t c0, bool fresh) {
            fill_dy(image, c0, {-top, 0}, one, {rows, l.out.w}, false);
            const Plane under = l.fill_x(image, top, rows, c0, fresh, x);
            Lookahead next_x = l.after(p.x, l.in, image, top * l.stride.h, rows * l.stride.h, c0);
            Lookahead next_dy = l.after(p.grad_y, l.out, image, top, rows, c0);
            const int64_t few = ceil_div(64, l.out.w);  // rows whose part of X stays in L1
            for (int64_t y = 0; y < rows; y += few) {
              const Extent part{std::min(few, rows - y), l.out.w};
              const int64_t share = ceil_div(part.area(), p.kernel_h);
              correlate(under.from_row(y * l.stride.h), dy + y * l.out.w * kWide, part, l.dilation,
                        l.stride, {dk + c0 * p.taps, l.kernel, kWide, kWide, nullptr}, [&] {
                          next_x.advance(share * l.stride.area());
                          next_dy.advance(share);
                        });
            }
          });
      contract(l.coefficients, p.num_atoms, dk, p.taps, l.panels, grad_atoms.mine());
    }
  }
  grad_atoms.finish();
}

}  // namespace dnc::cpu
