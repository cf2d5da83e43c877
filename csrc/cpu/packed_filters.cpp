// Makes the filters of packed_conv.cpp: composes A·D, transforms, and narrows, a panel at a time.
#include "packed.h"
#include "stages.h"

namespace dnc::cpu::packed {
namespace {

constexpr int kBatch = 8;  // source channels that are transposed together

// Kernels (n, c, taps), or coefficients (n, c, m) with atoms (m, kh, kw).
struct Weights {
  const float *data, *atoms;
  int64_t sources, targets;
  int m, taps;
  bool backward;

  int64_t scratch() const { return int64_t{kBatch} * (m + taps) * kWide; }

  // Calls body(source channel, its kernels (taps, panel)) for the panel of targets from `first`.
  template <class Body>
  DNC_INLINE void for_kernels(int64_t first, float* scratch, Body body) const {
    float* const kernels = scratch + kBatch * m * kWide;
    for (int64_t s0 = 0; s0 < sources; s0 += kBatch) {
      const int count = std::min<int64_t>(kBatch, sources - s0);
      transpose(first, s0, count, scratch);
      for (int s = 0; s < count; ++s) {
        const float* factors = scratch + s * m * kWide;
        if (atoms) compose(factors, kernels);
        body(s0 + s, atoms ? kernels : factors);
      }
    }
  }

 private:
  // to (count, m, panel). Rows lie too far apart to be guessed, so it asks for the next ones.
  void transpose(int64_t first, int64_t s0, int count, float* to) const {
    const int64_t row = (backward ? targets : sources) * m;
    const float* from = data + (backward ? s0 * row + first * m : first * row + s0 * m);
    const int rows = backward ? count : kWide, run = (backward ? kWide : count) * m;
    const float* next = from + 2 * (backward ? kBatch * row : run);
    for (int r = 0; r < rows; ++r) {
      for (int at = 0; at < run; at += kLine) __builtin_prefetch(next + r * row + at, 0, 2);
    }
    if (!backward) return transpose_panel(from, row, targets - first, run, to, kWide);
    for (int s = 0; s < count; ++s) {
      transpose_panel(from + s * row, m, targets - first, m, to + s * m * kWide, kWide);
    }
  }

  DNC_INLINE void compose(const float* factors, float* kernels) const {
    if (taps != 9)
      return multiply<float>({atoms, 1, taps}, factors, taps, m, kernels, kWide, false);
    _Pragma("GCC unroll 1") for (int at = 0; at < kWide; at += kStep) {
      Floats sums[9] = {};
      for (int k = 0; k < m; ++k) {
        const Floats factor = load(factors + k * kWide + at);
        DNC_UNROLL for (int t = 0; t < 9; ++t) sums[t] += atoms[k * 9 + t] * factor;
      }
      DNC_UNROLL for (int t = 0; t < 9; ++t) store(kernels + t * kWide + at, sums[t]);
    }
  }
};

// Narrow filters are transformed twice, for their units and for their values: that costs less than
// holding 36 points of a panel, which outgrow L2.
template <class Product, class Scheme>
void pack_winograd(const Weights& w, const Tensor& out, int threads) {
  constexpr int kSide = Scheme::kFilter.kRows, kPoints = kPointsOf<Scheme>, kSize = 9 * kWide;
  constexpr bool kNarrow = Product::kPerWord > 1;
  const Layout<Product> layout{kPoints, w.sources, w.targets};
  float* const filters = words_of(out, layout.size());
  const int64_t per_thread = w.scratch() + kNarrow * layout.padded_depth() * kSize;
  float* const memory = workspace<float>(threads * per_thread);
  const int64_t tap_step = w.backward ? -kWide : kWide;  // backward, kernels turn by 180°
  const auto for_points = [=](const float* kernels, auto visit) __attribute__((always_inline)) {
    transform<Scheme::kFilter>(
        [&](int i, int j) { return load(kernels + 4 * kWide + (i * 3 + j - 4) * tap_step); },
        [&](int i, int j, Floats value) { visit(i * kSide + j, value); });
  };
  parallel_for(layout.width / kWide, threads, [&](int64_t task, int thread) {
    const int64_t first = task * kWide, step = layout.panel(1, first) - layout.panel(0, first);
    float *const scratch = memory + thread * per_thread, *const held = scratch + w.scratch();
    float* const panel = filters + layout.panel(0, first);
    alignas(64) float factors[kPoints][kWide] = {};  // at first, the columns' sizes
    w.for_kernels(first, scratch, [&](int64_t s, const float* kernels) {
      _Pragma("GCC unroll 1") for (int at = 0; at < kWide; at += kStep) {
        if constexpr (!kNarrow) {
          float* to = panel + (1 + s) * kWide + at;
          for_points(kernels + at, [&](int, Floats v) { store(to, v), to += step; });
        } else {
          DNC_UNROLL for (int t = at; t < kSize; t += kWide)
              store(held + s * kSize + t, load(kernels + t));
        }
        if constexpr (Product::kScaled) {
          for_points(kernels + at, [&](int p, Floats v) {
            store(factors[p] + at, Product::grow(load(factors[p] + at), v));
          });
        }
      }
    });
    for (int p = 0; p < kPoints; ++p) {
      for (int c = 0; c < kWide; ++c)
        factors[p][c] = 1 / (panel[p * step + c] = Product::unit(factors[p][c]));
    }
    if constexpr (kNarrow) {
      std::fill(held + w.sources * kSize, held + layout.padded_depth() * kSize, 0.f);
      for (int64_t word = 0; word < layout.words; ++word) {
        _Pragma("GCC unroll 1") for (int at = 0; at < kWide; at += kStep) {
          const float* kernels = held + layout.first_of(word) * kSize + at;
          float* to = panel + (layout.kHead + word) * kWide + at;
          Words fields[kPoints];
          DNC_UNROLL for (int i = 0; i < layout.kPer; ++i) {
            for_points(kernels + i * kStep * kSize, [&](int p, Floats v) DNC_ALWAYS {
              fields[p] = (i ? fields[p] : Words{}) | Product::field(i, v, load(factors[p] + at));
              if (i + 1 < layout.kPer) return;
              __builtin_prefetch(to + 2 * kWide, 1);
              store(to, floats_of(fields[p])), to += step;
            });
          }
        }
      }
      for (int p = 0; p < kPoints; ++p) write_offsets<Product>(layout.words, panel + p * step);
    }
  });
}

template <class Product>
void pack_direct(const Weights& w, const std::vector<Phase>& phases, const Tensor& out,
                 int threads) {
  constexpr bool kNarrow = Product::kPerWord > 1;
  struct Part {
    Layout<Product> layout;
    int64_t packed, staged;  // where it starts in the filters, and in a thread's scratch
  };
  std::vector<Part> parts;
  int64_t size = 0, per_thread = w.scratch();
  for (const Phase& phase : phases) {
    parts.push_back({{1, w.sources * std::ssize(phase.taps), w.targets}, size, per_thread});
    size += parts.back().layout.size();
    per_thread += kNarrow * parts.back().layout.padded_depth() * kWide;
  }
  float *const filters = words_of(out, size), *memory = workspace<float>(threads * per_thread);
  parallel_for(parts[0].layout.width / kWide, threads, [&](int64_t task, int thread) {
    float* const scratch = memory + thread * per_thread;
    const auto panel = [&](const Part& p) {
      return filters + p.packed + p.layout.panel(0, task * kWide);
    };
    const auto values = [&](const Part& p) {
      return kNarrow ? scratch + p.staged : panel(p) + kWide;
    };
    w.for_kernels(task * kWide, scratch, [&](int64_t s, const float* kernels) {
      for (size_t i = 0; i < parts.size(); ++i) {
        float* to = values(parts[i]) + s * kWide;
        for (const Tap& tap : phases[i].taps) {
          read_panel(kernels + tap.index * kWide, kWide, to);
          to += w.sources * kWide;
        }
      }
    });
    for (const Part& part : parts) finish_panel(part.layout, values(part), panel(part));
  });
}

DNC_KERNEL(pack_filters) { pack_filters(args); }

}  // namespace

void pack_filters(const Arguments& args) {
  const Form form(args);
  const Tensor &weight = args.tensor("weight"), &atoms = args.tensor("atoms");
  const Weights w{.data = weight.as<float>(),
                  .atoms = atoms.as<float>(),
                  .sources = weight.size(form.backward ? 0 : 1),
                  .targets = weight.size(form.backward ? 1 : 0),
                  .m = static_cast<int>(weight.size(2)),
                  .taps = form.kernel[0] * form.kernel[1],
                  .backward = form.backward};
  require(w.atoms ? atoms.shape == std::vector<int64_t>{w.m, form.kernel[0], form.kernel[1]}
                  : w.m == w.taps,
          "the weights do not match the kernel's size");
  const Tensor& out = args.tensor("filters");
  with_any_product(form.product, [&]<class Product>() {
    if (!form.tile) return pack_direct<Product>(w, form.phases(), out, args.threads);
    with_scheme(form.tile,
                [&]<class Scheme>() { pack_winograd<Product, Scheme>(w, out, args.threads); });
  });
}

}  // namespace dnc::cpu::packed
