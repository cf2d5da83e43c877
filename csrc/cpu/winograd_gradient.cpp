// The atoms' gradient of a dense 3×3 with stride and padding 1, in a quarter of the direct form's
// multiplications. The convolution itself is packed_conv.cpp's, on the same schemes.
//
// In the backward pass's terms, dY is the source and X lies as the target. Both are transformed,
// and their product at each point is the gradient of the transformed, flipped filters. That is
// transformed back and contracted with A a cache block at a time, so dK never reaches main memory.
#include "register_tile.h"
#include "stages.h"
#include "winograd_schemes.h"

namespace dnc::cpu {
namespace {

constexpr int kWide = kPanel<float>, kStep = kLanes<float>, kTaps = 9;
constexpr int kDepth = 64;       // source channels per block of filters
constexpr int kLeastTiles = 16;  // in a block that is split to feed more threads

struct Problem {
  int64_t batch;
  int height, width, m;
  const float *source, *x;  // (batch, height, width, sources or targets)
  int64_t sources, targets;
  const float* coefficients;  // (sources, targets, m)
  float* grad_atoms;
  bool narrow;
};

// Rewrites rows (count, kWidth) so that row i holds rows 2i and 2i + 1, as pairs of bfloat16.
template <int kWidth>
void pair_rows(float* rows, int64_t count) {
  for (int64_t i = 0; i < count; i += 2) {
    DNC_UNROLL for (int at = 0; at < kWidth; at += kStep) {
      const auto value = [&](int j) {
        return i + j < count ? load(rows + (i + j) * kWidth + at) : Floats{};
      };
      store(rows + i / 2 * kWidth + at, word_of<BFloat16>(value, Floats{}));
    }
  }
}

// out (kDepth, panel) = sourceᵀ · x, for paired rows (pairs, kDepth) and (pairs, panel).
void multiply_pairs(const float* source, const float* x, int64_t pairs, float* out) {
  for (int s = 0; s < kDepth; s += 8) {
    RegisterTile<BFloat16, 8, 1> tile;
    for (int64_t t = 0; t < pairs; ++t) tile.add(source + t * kDepth + s, 1, x + t * kWide, 0);
    DNC_UNROLL for (int i = 0; i < 8 * kPanelVectors; ++i) {
      store(out + s * kWide + i * kStep, tile.sum(i / kPanelVectors, i % kPanelVectors));
    }
  }
}

// One thread's buffers, and the steps of its work on a block of tiles.
template <class Scheme>
class Worker {
 public:
  static constexpr int kSide = Scheme::kFilter.kRows, kPoints = kSide * kSide;
  static constexpr int kTile = Scheme::kOutput.kRows, kPatch = Scheme::kInput.kColumns;

  // The extra cache line per point keeps a transform's stores out of one cache set.
  static constexpr int64_t kFilterStep = kDepth * kWide + 16;

  static int64_t floats(const Problem& p, int64_t block) {
    const int64_t per_point =
        ceil_div(p.sources, kDepth) * (block * kDepth + 16) + block * kWide + 16 + kFilterStep;
    return round_up(kPoints * per_point + kDepth * (p.m + kTaps) * kWide + kDepth, 16);
  }

  Worker(const Problem& p, int64_t block, float* memory)
      : p_(p), source_step_(block * kDepth + 16), panel_step_(block * kWide + 16) {
    const auto take = [&](int64_t count) { return (memory += count) - count; };
    source_ = take(ceil_div(p.sources, kDepth) * kPoints * source_step_);
    x_ = take(kPoints * panel_step_);
    filters_ = take(kPoints * kFilterStep);
    coefficients_ = take(kDepth * p.m * kWide);
    taps_ = take(kDepth * kTaps * kWide);
    zeros_ = std::fill_n(memory, kDepth, 0.f) - kDepth;
  }

  void transform_source(int64_t first, int64_t count) {
    first_ = first;
    count_ = count;
    for (int64_t t = 0; t < count; ++t) {
      int64_t pixels[kPatch][kPatch];
      locate(t, Scheme::kHalo, pixels);
      for (int64_t s0 = 0; s0 < p_.sources; s0 += kDepth) {
        float* to = source_ + s0 / kDepth * kPoints * source_step_ + t * kDepth;
        read_tile<Scheme::kInput, kDepth>(p_.source + s0, p_.sources, p_.sources - s0, pixels, to,
                                          source_step_);
      }
    }
    for (int64_t i = 0; p_.narrow && i < ceil_div(p_.sources, kDepth) * kPoints; ++i) {
      pair_rows<kDepth>(source_ + i * source_step_, count);
    }
  }

  void run_panel(int64_t t0, Vec<float>* grad_atoms) {
    for (int64_t t = 0; t < count_; ++t) {
      int64_t pixels[kTile][kTile];
      locate(t, 0, pixels);
      prefetch(p_.x + t0, t);
      read_tile<Scheme::kOutput.transposed(), kWide>(p_.x + t0, p_.targets, p_.targets - t0, pixels,
                                                     x_ + t * kWide, panel_step_);
    }
    for (int64_t s0 = 0; s0 < p_.sources; s0 += kDepth) {
      const int depth = std::min<int64_t>(kDepth, p_.sources - s0);
      pack_coefficients(s0, depth, t0);
      for (int point = 0; point < kPoints; ++point) {
        const float* source = source_ + (s0 / kDepth * kPoints + point) * source_step_;
        float* filters = filters_ + point * kFilterStep;
        if (p_.narrow) {
          if (!s0) pair_rows<kWide>(x_ + point * panel_step_, count_);
          multiply_pairs(source, x_ + point * panel_step_, ceil_div(count_, 2), filters);
        } else {
          multiply<float>({source, 1, kDepth}, x_ + point * panel_step_, depth, count_, filters,
                          kWide, false);
        }
      }
      contract_filters(depth, grad_atoms);
    }
  }

 private:
  // The pixel numbers of a tile and its halo; −1 outside the image.
  template <int kSize>
  DNC_INLINE void locate(int64_t t, int halo, int64_t (&pixels)[kSize][kSize]) const {
    const int64_t across = ceil_div(p_.width, kTile), down = ceil_div(p_.height, kTile);
    const int64_t row = (first_ + t) / across, image = row / down;
    const int64_t top = (row - image * down) * kTile - halo;
    const int64_t left = (first_ + t - row * across) * kTile - halo;
    for (int i = 0; i < kSize; ++i) {
      for (int j = 0; j < kSize; ++j) {
        const int64_t y = top + i, x = left + j;
        const bool inside = y >= 0 && y < p_.height && x >= 0 && x < p_.width;
        pixels[i][j] = inside ? (image * p_.height + y) * p_.width + x : -1;
      }
    }
  }

  // Asks for a panel of the tile that is two turns away. Tiles defeat the hardware's guess.
  DNC_INLINE void prefetch(const float* image, int64_t t) const {
    if (t + 2 >= count_) return;
    int64_t pixels[kTile][kTile];
    locate(t + 2, 0, pixels);
    for (int i = 0; i < kTile; ++i) {
      for (int j = 0; j < kTile; ++j) {
        for (int at = 0; pixels[i][j] >= 0 && at < kWide; at += 16) {
          __builtin_prefetch(image + pixels[i][j] * p_.targets + at);
        }
      }
    }
  }

  // Transforms kChannels of a tile, of which `count` exist, to (point, channel).
  template <auto kMatrix, int kChannels, int kSize>
  void read_tile(const float* image, int64_t pixel_step, int64_t count,
                 const int64_t (&pixels)[kSize][kSize], float* to, int64_t point_step) const {
    const float* from[kSize][kSize];
    float padded[kSize][kSize][kChannels];
    for (int i = 0; i < kSize; ++i) {
      for (int j = 0; j < kSize; ++j) {
        from[i][j] = pixels[i][j] < 0 ? zeros_ : image + pixels[i][j] * pixel_step;
        if (count < kChannels) {
          std::fill(std::copy_n(from[i][j], count, padded[i][j]), padded[i][j] + kChannels, 0.f);
          from[i][j] = padded[i][j];
        }
      }
    }
    _Pragma("GCC unroll 1") for (int at = 0; at < kChannels; at += kStep) {
      transform<kMatrix>(
          [&](int i, int j) { return load(from[i][j] + at); },
          [&](int i, int j, Vec<float> v) { store(to + (i * kSide + j) * point_step + at, v); });
    }
  }

  // coefficients_ (depth, m, panel) = A for a block of sources and a panel of targets.
  void pack_coefficients(int64_t s0, int depth, int64_t t0) {
    const int64_t row = p_.targets * p_.m;
    const float* from = p_.coefficients + s0 * row + t0 * p_.m;
    for (int64_t s = 0; s < depth; ++s, from += row) {
      for (int at = 0; s + 4 < depth && at < p_.m * kWide; at += 16) {
        __builtin_prefetch(from + 4 * row + at);  // rows are too far apart to be guessed
      }
      transpose_panel(from, p_.m, p_.targets - t0, p_.m, coefficients_ + s * p_.m * kWide, kWide);
    }
  }

  void contract_filters(int depth, Vec<float>* grad_atoms) {
    for (int s = 0; s < depth; ++s) {
      _Pragma("GCC unroll 1") for (int at = 0; at < kWide; at += kStep) {
        const float* from = filters_ + s * kWide + at;
        float* to = taps_ + s * kTaps * kWide + at;
        transform<Scheme::kFilter.transposed()>(
            [&](int i, int j) { return load(from + (i * kSide + j) * kFilterStep); },
            [&](int i, int j, Vec<float> v) { store(to + (i * 3 + j) * kWide, v); });
      }
    }
    contract(coefficients_, p_.m, taps_, kTaps, depth, grad_atoms);
  }

  const Problem& p_;
  const int64_t source_step_, panel_step_;  // between points
  int64_t first_ = 0, count_ = 0;           // the tiles at hand
  float* source_;                           // (source block, point, tile, kDepth)
  float* x_;                                // (point, tile, panel)
  float* filters_;                          // their gradient: (point, kDepth, panel)
  float* coefficients_;                     // (kDepth, m, panel)
  float* taps_;                             // (kDepth, 9, panel)
  float* zeros_;                            // stands in for pixels in the padding
};

template <class Scheme>
void accumulate(const Problem& p, int threads) {
  using Steps = Worker<Scheme>;
  const int64_t tiles =
      p.batch * ceil_div(p.height, Steps::kTile) * ceil_div(p.width, Steps::kTile);
  const int64_t panels = ceil_div(p.targets, kWide);
  // Each block of tiles contracts the filters anew, so blocks are as large as the cache allows,
  // unless that would leave threads idle.
  const int64_t most = std::clamp<int64_t>(16384 / p.sources, 64, 128) * 36 / Steps::kPoints;
  const int64_t parts = std::min(threads / panels, tiles / kLeastTiles);
  const int64_t block = ceil_div(tiles, std::max(ceil_div(tiles, most), parts));
  const int64_t tasks = ceil_div(tiles, block) * panels, runs = std::min<int64_t>(threads, tasks);
  const int64_t per_run = Steps::floats(p, block);
  float* const memory = workspace<float>(runs * per_run);
  const AtomGradient<float> grad_atoms(p.grad_atoms, p.m * kTaps, threads);

  // Each thread takes a run of (block, panel) pairs; threads that share a block each transform it.
  // The team keeps torch's size: libgomp would end the spare threads, and torch start them again.
#pragma omp parallel for schedule(static, 1) num_threads(threads)
  for (int64_t run = 0; run < runs; ++run) {
    Steps worker(p, block, memory + run * per_run);
    int64_t held = -1;
    for (int64_t task = tasks * run / runs; task < tasks * (run + 1) / runs; ++task) {
      if (const int64_t first = task / panels * block; first != held) {
        worker.transform_source(held = first, std::min(block, tiles - first));
      }
      worker.run_panel(task % panels * kWide, grad_atoms.mine());
    }
  }
  grad_atoms.finish();
}

DNC_KERNEL(winograd_gradient) {
  winograd_gradient(BackwardParams<float>(args), args.integer("narrow"), args.threads);
}

}  // namespace

void winograd_gradient(const BackwardParams<float>& p, bool narrow, int threads) {
  require(p.kernel_h == 3 && p.kernel_w == 3 && p.stride_h == 1 && p.stride_w == 1 &&
              p.pad_h == 1 && p.pad_w == 1 && p.dilation_h == 1 && p.dilation_w == 1 &&
              p.groups == 1,
          "Winograd needs a dense 3x3 kernel with stride, padding and dilation 1");
  const Problem problem{.batch = p.batch,
                        .height = p.in_h,
                        .width = p.in_w,
                        .m = p.num_atoms,
                        .source = p.grad_y,
                        .x = p.x,
                        .sources = p.out_channels,
                        .targets = p.in_channels,
                        .coefficients = p.coefficients,
                        .grad_atoms = p.grad_atoms,
                        .narrow = narrow};
  with_scheme(std::max(p.in_h, p.in_w),
              [&]<class Scheme>() { accumulate<Scheme>(problem, threads); });
  for (float* atom = p.grad_atoms; atom < p.grad_atoms + p.num_atoms * kTaps; atom += kTaps) {
    std::reverse(atom, atom + kTaps);  // which turns it back by 180°
  }
}

}  // namespace dnc::cpu
