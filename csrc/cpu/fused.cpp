// The fused convolution, for every shape. It never forms K.
//   Forward, atoms first:  Z[p,k,c] = Σ_t D[k,t]·X[p+t,c], then Y[p,n] = Σ Z[p,k,c]·A[n,c,k].
//   Backward, mix first:   G[p,k,c] = Σ_n dY[p,n]·A[n,c,k] serves both gradients:
//                          dX[p+t,c] += Σ_k D[k,t]·G[p,k,c] and dD[k,t] = Σ G[p,k,c]·X[p+t,c].
// Z and G exist for one tile of pixels and one panel of channels at a time, in the core's cache.
#include "panel.h"
#include "stages.h"

namespace dnc::cpu {
namespace {

// Pixels per tile: as many as keep Z or G, and the patches, within 128 KB.
int64_t tile_pixels(int m, int taps) {
  const int64_t fit = (128 << 10) / (int64_t{m + taps} * kPanelVectors * kVectorBytes);
  return std::clamp<int64_t>(fit / kTileRows * kTileRows, kTileRows, 96);
}

// Calls visit(t, offset) for each tap of an output pixel, with the offset of the input pixel's
// channel 0, or −1 in the padding.
template <class Visit>
DNC_INLINE void for_each_tap(const ConvShape& s, int64_t pixel, Visit visit) {
  const int64_t row = pixel / s.out_w, image = row / s.out_h;
  const int64_t top = (row - image * s.out_h) * s.stride_h - s.pad_h;
  const int64_t left = (pixel - row * s.out_w) * s.stride_w - s.pad_w;
  for (int64_t i = 0, t = 0; i < s.kernel_h; ++i) {
    for (int64_t j = 0; j < s.kernel_w; ++j, ++t) {
      const int64_t y = top + i * s.dilation_h, x = left + j * s.dilation_w;
      const bool inside = y >= 0 && y < s.in_h && x >= 0 && x < s.in_w;
      visit(t, inside ? ((image * s.in_h + y) * s.in_w + x) * s.in_channels : -1);
    }
  }
}

// patch (taps, panel) = `count` channels of x, from `channel` on, under each tap of a pixel.
template <class T>
DNC_INLINE void gather(const ConvParams<T>& p, int64_t pixel, int64_t channel, int64_t count,
                       T* patch) {
  for_each_tap(p, pixel, [&](int64_t t, int64_t offset) {
    read_panel(offset < 0 ? nullptr : p.x + offset + channel, count, patch + t * kPanel<T>);
  });
}

template <class T>
void forward(const ForwardParams<T>& p, int threads) {
  constexpr int64_t kWide = kPanel<T>;
  const int64_t m = p.num_atoms, c = p.in_channels / p.groups, n = p.out_channels / p.groups;
  const int64_t in_panels = ceil_div(c, kWide), out_panels = ceil_div(n, kWide);
  const int64_t pixels = p.batch * p.out_h * p.out_w, depth = m * kWide;
  const int64_t most = tile_pixels(m, 0);
  const int64_t tile = ceil_div(pixels, ceil_div(pixels, most)), tiles = ceil_div(pixels, tile);
  // With fewer tiles than threads, threads share a tile's output channels.
  const int64_t share = ceil_div(out_panels, ceil_div(threads, tiles * p.groups));
  const int64_t shares = ceil_div(out_panels, share);

  // Packed A: (group, in panel, out panel, atom, input lane, output lane).
  const int64_t blocks = p.groups * in_panels * out_panels;
  const int64_t per_thread = (p.taps + tile * m + tile * share) * kWide;
  T* const packed = workspace<T>(blocks * depth * kWide + threads * per_thread);

#pragma omp parallel num_threads(threads)
  {
#pragma omp for
    for (int64_t block = 0; block < blocks; ++block) {
      const int64_t group = block / (in_panels * out_panels);
      const int64_t n0 = block % out_panels * kWide, c0 = block / out_panels % in_panels * kWide;
      for (int64_t i = 0; i < kWide; ++i) {
        const T* from = p.coefficients + ((group * n + n0) * c + std::min(c0 + i, c - 1)) * m;
        transpose_panel(from, c * m, c0 + i < c ? n - n0 : 0, m,
                        packed + (block * depth + i) * kWide, kWide * kWide);
      }
    }

    T* const patch = packed + blocks * depth * kWide + thread_number() * per_thread;
    T* const z = patch + p.taps * kWide;  // (tile, m, panel)
    T* const sums = z + tile * depth;     // (share, tile, panel)
#pragma omp for schedule(dynamic)
    for (int64_t task = 0; task < tiles * p.groups * shares; ++task) {
      const int64_t p0 = task / (p.groups * shares) * tile, rows = std::min(tile, pixels - p0);
      const int64_t group = task / shares % p.groups;
      const int64_t first = task % shares * share, count = std::min(share, out_panels - first);
      for (int64_t o = 0; o < count; ++o) {
        const int64_t n0 = (first + o) * kWide;
        for (int64_t r = 0; r < rows; ++r) {
          const T* bias = p.bias ? p.bias + group * n + n0 : nullptr;
          read_panel(bias, n - n0, sums + (o * tile + r) * kWide);
        }
      }
      for (int64_t i = 0; i < in_panels; ++i) {
        for (int64_t r = 0; r < rows; ++r) {
          gather(p, p0 + r, group * c + i * kWide, c - i * kWide, patch);
          multiply<T>({p.atoms, p.taps, 1}, patch, m, p.taps, z + r * depth, kWide, false);
        }
        const T* a = packed + ((group * in_panels + i) * out_panels + first) * depth * kWide;
        for (int64_t o = 0; o < count; ++o) {
          multiply<T>({z, depth, 1}, a + o * depth * kWide, rows, depth, sums + o * tile * kWide,
                      kWide, true);
        }
      }
      for (int64_t r = 0; r < rows; ++r) {
        for (int64_t o = 0; o < count; ++o) {
          const int64_t n0 = (first + o) * kWide;
          T* y = p.y + (p0 + r) * p.out_channels + group * n + n0;
          write_panel(sums + (o * tile + r) * kWide, n - n0, y);
        }
      }
    }
  }
}

// A task owns one panel of channels in whole images, so no two add to the same part of dX.
template <class T>
void backward(const BackwardParams<T>& p, int threads) {
  constexpr int64_t kWide = kPanel<T>;
  constexpr int64_t kDepth = 256;  // output channels per product, so that its A stays in L1
  const int64_t m = p.num_atoms, c = p.in_channels / p.groups, n = p.out_channels / p.groups;
  const int64_t in_panels = ceil_div(c, kWide), panels = p.groups * in_panels;
  const int64_t in_area = int64_t{p.in_h} * p.in_w, out_area = int64_t{p.out_h} * p.out_w;
  const int64_t tile = tile_pixels(m, p.taps);
  const int64_t images = std::max<int64_t>(1, 2 * tile / out_area);

  // Packed A: (group, in panel, atom, output channel, input lane).
  const int64_t per_thread = (tile * m + tile * p.taps + p.taps) * kWide;
  T* const packed = workspace<T>(panels * m * n * kWide + threads * per_thread);
  const AtomGradient<T> grad_atoms(p.grad_atoms, m * p.taps, threads);

#pragma omp parallel num_threads(threads)
  {
#pragma omp for
    for (int64_t filter = 0; filter < p.out_channels; ++filter) {
      for (int64_t i = 0; i < in_panels; ++i) {
        T* to = packed + ((filter / n * in_panels + i) * m * n + filter % n) * kWide;
        const T* from = p.coefficients + (filter * c + i * kWide) * m;
        transpose_panel(from, m, c - i * kWide, m, to, n * kWide);
      }
    }

    T* const g = packed + panels * m * n * kWide + thread_number() * per_thread;
    T* const patches = g + tile * m * kWide;            // (tile, taps, panel)
    T* const spread = patches + tile * p.taps * kWide;  // (taps, panel)
#pragma omp for schedule(static, 1)
    for (int64_t task = 0; task < ceil_div(p.batch, images) * panels; ++task) {
      const int64_t panel = task % panels, group = panel / in_panels;
      const int64_t c0 = panel % in_panels * kWide, channel = group * c + c0, count = c - c0;
      const int64_t first = task / panels * images, last = std::min(first + images, p.batch);
      for (int64_t q = first * in_area; p.grad_x && q < last * in_area; ++q) {
        static constexpr T kZeros[kWide] = {};
        write_panel(kZeros, count, p.grad_x + q * p.in_channels + channel);
      }
      for (int64_t p0 = first * out_area; p0 < last * out_area; p0 += tile) {
        const int64_t rows = std::min(tile, last * out_area - p0);
        for (int64_t n0 = 0; n0 < n; n0 += kDepth) {
          const Scalars<T> dy{p.grad_y + p0 * p.out_channels + group * n + n0, p.out_channels, 1};
          for (int64_t k = 0; k < m; ++k) {
            multiply(dy, packed + ((panel * m + k) * n + n0) * kWide, rows,
                     std::min(kDepth, n - n0), g + k * kWide, m * kWide, n0 > 0);
          }
        }
        for (int64_t r = 0; p.grad_x && r < rows; ++r) {
          multiply<T>({p.atoms, 1, p.taps}, g + r * m * kWide, p.taps, m, spread, kWide, false);
          for_each_tap(p, p0 + r, [&](int64_t t, int64_t offset) {
            if (offset < 0) return;
            DNC_UNROLL for (int at = 0; at < kWide; at += kLanes<T>) {
              T* to = p.grad_x + offset + channel + at;
              store(to, load(to, count - at) + load(spread + t * kWide + at), count - at);
            }
          });
        }
        if (p.grad_atoms) {
          for (int64_t r = 0; r < rows; ++r) {
            gather(p, p0 + r, channel, count, patches + r * p.taps * kWide);
          }
          contract(g, m, patches, p.taps, rows, grad_atoms.mine());
        }
      }
    }
  }
  grad_atoms.finish();
}

}  // namespace

void fused_backward(const BackwardParams<float>& p, int threads) { backward(p, threads); }

DNC_KERNEL(fused_forward) {
  if (args.tensor("x").dtype == DType::kFloat64) {
    return forward(ForwardParams<double>(args), args.threads);
  }
  forward(ForwardParams<float>(args), args.threads);
}

DNC_KERNEL(fused_backward) {
  if (args.tensor("x").dtype == DType::kFloat64) {
    return backward(BackwardParams<double>(args), args.threads);
  }
  backward(BackwardParams<float>(args), args.threads);
}

}  // namespace dnc::cpu
