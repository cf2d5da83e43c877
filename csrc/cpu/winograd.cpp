// Dense 3×3 with stride and padding 1, in a quarter of the direct form's multiplications.
//
// One routine serves both passes. It convolves a source (X, or dY with the filters flipped and
// transposed) into a target (Y or dX). In the backward pass the transformed source also meets the
// transformed X, which gives the filters' gradient; that is contracted with A at once. Filters are
// composed and transformed a cache block at a time, so neither K nor dK reaches main memory.
#include <vector>

#include "conv_params.h"
#include "register_tile.h"
#include "winograd_schemes.h"

namespace dnc::cpu {
namespace {

constexpr int kWide = kPanel<float>, kStep = kLanes<float>, kTaps = 9;
constexpr int kDepth = 64;       // source channels per block of filters
constexpr int kLeastTiles = 16;  // in a block that is split to feed more threads

struct Problem {
  int64_t batch;
  int height, width, m;
  const float* source = nullptr;  // (batch, height, width, sources)
  float* target = nullptr;        // (batch, height, width, targets), or null
  int64_t sources, targets;
  const float* atoms;  // (m, 9), flipped in the backward pass
  const float*
      coefficients;  // atom k of a filter is at source·source_step + target·target_step + k
  int64_t source_step, target_step;
  const float* bias = nullptr;
  const float* x = nullptr;  // laid out as the target; set if grad_atoms is
  float* grad_atoms = nullptr;
  bool narrow = false;  // without a target, grad_atoms may come from bfloat16 products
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
    const int64_t per_point = ceil_div(p.sources, kDepth) * (block * kDepth + 16) +
                              2 * (block * kWide + 16) + kFilterStep;
    return round_up(kPoints * per_point + kDepth * (p.m + kTaps) * kWide + kDepth, 16);
  }

  Worker(const Problem& p, int64_t block, float* memory)
      : p_(p), source_step_(block * kDepth + 16), panel_step_(block * kWide + 16) {
    const auto take = [&](int64_t count) { return (memory += count) - count; };
    source_ = take(ceil_div(p.sources, kDepth) * kPoints * source_step_);
    target_ = take(kPoints * panel_step_);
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
    for (int64_t t = 0; grad_atoms && t < count_; ++t) {
      int64_t pixels[kTile][kTile];
      locate(t, 0, pixels);
      prefetch(p_.x + t0, t);
      read_tile<Scheme::kOutput.transposed(), kWide>(p_.x + t0, p_.targets, p_.targets - t0, pixels,
                                                     x_ + t * kWide, panel_step_);
    }
    for (int64_t s0 = 0; s0 < p_.sources; s0 += kDepth) {
      const int depth = std::min<int64_t>(kDepth, p_.sources - s0);
      pack_coefficients(s0, depth, t0);
      if (p_.target) make_filters(depth);
      for (int point = 0; point < kPoints; ++point) {
        const float* source = source_ + (s0 / kDepth * kPoints + point) * source_step_;
        float* filters = filters_ + point * kFilterStep;
        if (p_.target) {
          multiply<float>({source, kDepth, 1}, filters, count_, depth,
                          target_ + point * panel_step_, kWide, s0 > 0);
        }
        if (p_.narrow) {
          if (!s0) pair_rows<kWide>(x_ + point * panel_step_, count_);
          multiply_pairs(source, x_ + point * panel_step_, ceil_div(count_, 2), filters);
        } else if (grad_atoms) {  // the filters' gradient takes their place
          multiply<float>({source, 1, kDepth}, x_ + point * panel_step_, depth, count_, filters,
                          kWide, false);
        }
      }
      if (grad_atoms) contract_filters(depth, grad_atoms);
    }
    if (p_.target) write_target(t0);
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
    const float* from = p_.coefficients + s0 * p_.source_step + t0 * p_.target_step;
    if (p_.source_step == p_.m) {
      return transpose_panel(from, p_.target_step, p_.targets - t0, int64_t{depth} * p_.m,
                             coefficients_, kWide);
    }
    for (int64_t s = 0; s < depth; ++s, from += p_.source_step) {
      for (int at = 0; s + 4 < depth && at < p_.m * kWide; at += 16) {
        __builtin_prefetch(from + 4 * p_.source_step + at);  // rows are too far apart to be guessed
      }
      transpose_panel(from, p_.target_step, p_.targets - t0, p_.m, coefficients_ + s * p_.m * kWide,
                      kWide);
    }
  }

  void make_filters(int depth) {
    const int m = p_.m;
    const float* atoms = p_.atoms;
    for (int s = 0; s < depth; ++s) {
      _Pragma("GCC unroll 1") for (int at = 0; at < kWide; at += kStep) {
        Vec<float> taps[kTaps] = {};
        for (int k = 0; k < m; ++k) {
          const Vec<float> a = load(coefficients_ + (int64_t{s} * m + k) * kWide + at);
          DNC_UNROLL for (int t = 0; t < kTaps; ++t) taps[t] += atoms[k * kTaps + t] * a;
        }
        float* to = filters_ + s * kWide + at;
        transform<Scheme::kFilter>(
            [&](int i, int j) { return taps[i * 3 + j]; },
            [&](int i, int j, Vec<float> v) { store(to + (i * kSide + j) * kFilterStep, v); });
      }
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

  void write_target(int64_t t0) {
    const int64_t count = p_.targets - t0, point_step = panel_step_;
    float bias[kWide], partial[kTile][kTile][kWide];
    read_panel(p_.bias ? p_.bias + t0 : nullptr, count, bias);
    for (int64_t t = 0; t < count_; ++t) {
      int64_t pixels[kTile][kTile];
      float* to[kTile][kTile];
      locate(t, 0, pixels);
      prefetch(p_.target + t0, t);
      const auto address = [&](int i, int j) { return p_.target + pixels[i][j] * p_.targets + t0; };
      for (int i = 0; i < kTile; ++i) {
        for (int j = 0; j < kTile; ++j) {
          to[i][j] = pixels[i][j] < 0 || count < kWide ? partial[i][j] : address(i, j);
        }
      }
      _Pragma("GCC unroll 1") for (int at = 0; at < kWide; at += kStep) {
        const float* from = target_ + t * kWide + at;
        const Vec<float> shift = load(bias + at);
        transform<Scheme::kOutput>(
            [&](int i, int j) { return load(from + (i * kSide + j) * point_step); },
            [&](int i, int j, Vec<float> v) { store(to[i][j] + at, v + shift); });
      }
      for (int i = 0; count < kWide && i < kTile; ++i) {
        for (int j = 0; j < kTile; ++j) {
          if (pixels[i][j] >= 0) std::copy_n(partial[i][j], count, address(i, j));
        }
      }
    }
  }

  const Problem& p_;
  const int64_t source_step_, panel_step_;  // between points
  int64_t first_ = 0, count_ = 0;           // the tiles at hand
  float* source_;                           // (source block, point, tile, kDepth)
  float *target_, *x_;                      // (point, tile, panel)
  float* filters_;                          // (point, kDepth, panel)
  float* coefficients_;                     // (kDepth, m, panel)
  float* taps_;                             // (kDepth, 9, panel)
  float* zeros_;                            // stands in for pixels in the padding
};

template <class Scheme>
void convolve(const Problem& p, int threads) {
  using Steps = Worker<Scheme>;
  const int64_t tiles =
      p.batch * ceil_div(p.height, Steps::kTile) * ceil_div(p.width, Steps::kTile);
  const int64_t panels = ceil_div(p.targets, kWide);
  // Each block of tiles makes the filters anew, so blocks are as large as the cache allows, unless
  // that would leave threads idle.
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

void convolve(const ConvShape& s, const Problem& p, int threads) {
  require(s.kernel_h == 3 && s.kernel_w == 3 && s.stride_h == 1 && s.stride_w == 1 &&
              s.pad_h == 1 && s.pad_w == 1 && s.dilation_h == 1 && s.dilation_w == 1 &&
              s.groups == 1,
          "winograd needs a dense 3x3 kernel with stride, padding and dilation 1");
  const int size = std::max(p.height, p.width);
  if (size == 1) return convolve<WholePixel>(p, threads);
  if (size == 2) return convolve<WholePair>(p, threads);
  convolve<FourOutputs>(p, threads);
}

// Reversing an atom's nine taps turns it by 180°.
void flip(float* atoms, int m) {
  for (int k = 0; k < m; ++k) std::reverse(atoms + k * kTaps, atoms + (k + 1) * kTaps);
}

// From the layer's inputs to its outputs. The backward pass turns it round.
Problem problem_of(const auto& p) {
  return {.batch = p.batch,
          .height = p.in_h,
          .width = p.in_w,
          .m = p.num_atoms,
          .sources = p.in_channels,
          .targets = p.out_channels,
          .atoms = p.atoms,
          .coefficients = p.coefficients,
          .source_step = p.num_atoms,
          .target_step = int64_t{p.in_channels} * p.num_atoms};
}

}  // namespace

DNC_KERNEL(winograd_forward) {
  const ForwardParams<float> p(args);
  Problem problem = problem_of(p);
  problem.source = p.x;
  problem.target = p.y;
  problem.bias = p.bias;
  convolve(p, problem, args.threads);
}

static void run_backward(const Arguments& args, bool narrow) {
  const BackwardParams<float> p(args);
  require(!narrow || (p.grad_atoms && !p.grad_x), "narrow products serve the atoms alone");
  std::vector<float> flipped(p.atoms, p.atoms + p.num_atoms * p.taps);
  require(p.taps == kTaps, "winograd needs a 3x3 kernel");
  flip(flipped.data(), p.num_atoms);
  Problem problem = problem_of(p);
  std::swap(problem.sources, problem.targets);
  std::swap(problem.source_step, problem.target_step);
  problem.source = p.grad_y;
  problem.target = p.grad_x;
  problem.atoms = flipped.data();
  problem.x = p.x;
  problem.grad_atoms = p.grad_atoms;
  problem.narrow = narrow;
  convolve(p, problem, args.threads);
  if (p.grad_atoms) flip(p.grad_atoms, p.num_atoms);
}

DNC_KERNEL(winograd_backward) { run_backward(args, false); }
DNC_KERNEL(winograd_backward_narrow) { run_backward(args, true); }

}  // namespace dnc::cpu
