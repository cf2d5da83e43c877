// A dense convolution on packed filters, forward or backward: see packed.h for the terms.
//
// A thread takes a block of rows. It gathers or transforms them, and narrows them. Then, for one
// group of target channels at a time, it multiplies at every point, transforms the sums back, and
// hands them to the epilogue. Only the source and the target reach main memory.
#include "epilogue.h"
#include "packed_product.h"
#include "stages.h"

namespace dnc::cpu::packed {
namespace {

// (batch, height, width, channels)
struct Map {
  int64_t batch, height, width, channels;

  explicit Map(const Tensor& t)
      : batch(t.size(0)), height(t.size(1)), width(t.size(2)), channels(t.size(3)) {}
  bool holds(int64_t y, int64_t x) const {
    return uint64_t(y) < uint64_t(height) && uint64_t(x) < uint64_t(width);
  }
  int64_t pixel(int64_t image, int64_t y, int64_t x) const {
    return (image * height + y) * width + x;
  }
  int64_t size() const { return batch * height * width * channels; }
};

struct Pass {
  const float* data;
  Map source, target;
  const Epilogue& epilogue;
};

// Rows are numbered by image, then down, then across.
struct Grid {
  int64_t down, across;

  struct Cell {
    int64_t image, y, x;
  };
  Cell cell(int64_t row) const { return {row / across / down, row / across % down, row % across}; }
  void advance(Cell& c) const {
    if (++c.x < across) return;
    c.x = 0;
    if (++c.y == down) c.y = 0, ++c.image;
  }
};

// A thread's room for values on their way to be narrowed: runs `step` apart, which start as zeros.
struct Stage {
  float* data;
  int64_t step;
  const float* zeros;  // stands in for a pixel in the padding
};

// The sums of a block's rows, for a group of target channels: (row, point, group).
struct Sums {
  float* data;
  int64_t row_step, group, first;
  int count;  // channels
};

template <class Scheme>
struct Winograd {
  static constexpr int kSide = Scheme::kFilter.kRows, kPoints = kPointsOf<Scheme>;
  static constexpr int kTile = Scheme::kOutput.kRows, kPatch = Scheme::kInput.kColumns;
  static constexpr int kRuns = kPoints, kPixels = kTile * kTile;

  const Pass& pass;
  Grid grid{ceil_div(pass.target.height, kTile), ceil_div(pass.target.width, kTile)};
  int64_t depth = pass.source.channels;

  // Calls visit(pixel, count) for the runs of a tile's pixels, `shift` down and to the right.
  template <class Visit>
  DNC_INLINE void for_runs(Grid::Cell cell, int shift, Visit visit) const {
    const Map& map = pass.target;
    const int64_t top = cell.y * kTile + shift, left = cell.x * kTile + shift;
    for (int64_t y = top; y < std::min(top + kTile, map.height); ++y) {
      visit(map.pixel(cell.image, y, left), std::min<int64_t>(kTile, map.width - left));
    }
  }
  template <class Visit>
  void for_sources(Grid::Cell cell, Visit visit) const {
    for_runs(cell, Scheme::kHalo, visit);  // earlier tiles have read the rest of its patch
  }
  template <class Visit>
  void for_targets(Grid::Cell cell, Visit visit) const {
    for_runs(cell, 0, visit);
  }
  int64_t most_sources() const { return kPixels; }

  template <class Product>
  void read(Grid::Cell cell, int rows, const Operands<Product> a, const Stage stage) const {
    constexpr bool kNarrow = Product::kPerWord > 1;
    const Map source = pass.source;
    const int64_t point_step = kNarrow ? stage.step : a.point_step;
    for (int r = 0; r < rows; ++r, grid.advance(cell)) {
      const int64_t top = cell.y * kTile - Scheme::kHalo, left = cell.x * kTile - Scheme::kHalo;
      const float* from[kPatch][kPatch];
      DNC_UNROLL for (int i = 0; i < kPatch; ++i) {
        const int64_t start = source.pixel(cell.image, top + i, left) * source.channels;
        DNC_UNROLL for (int j = 0; j < kPatch; ++j) {
          const bool inside = source.holds(top + i, left + j);
          from[i][j] = inside ? pass.data + start + j * source.channels : stage.zeros;
        }
      }
      _Pragma("GCC unroll 1") for (int64_t c = 0; c < source.channels; c += kStep) {
        float* to = kNarrow ? stage.data + c : a.row(r) + a.offset(c);
        transform<Scheme::kInput>([&](int i, int j) { return load(from[i][j] + c); },
                                  [&](int, int, Floats v) { store(to, v), to += point_step; });
      }
      if constexpr (kNarrow) {
        const auto run = [&](int point) { return stage.data + point * stage.step; };
        a.template put<kPoints>(run, a.row(r), a.point_step, a.units + r * kPoints);
      }
    }
  }

  void write(Grid::Cell cell, int rows, const Sums sums) const {
    alignas(64) float outputs[kTile][kTile][kLargestGroup];
    Place places[kPixels];
    for (int r = 0; r < rows; ++r, grid.advance(cell)) {
      _Pragma("GCC unroll 1") for (int c = 0; c < sums.count; c += kStep) {
        const float* from = sums.data + r * sums.row_step + c;
        transform<Scheme::kOutput>(
            [&](int i, int j) { return load(from + (i * kSide + j) * sums.group); },
            [&](int i, int j, Floats v) { store(outputs[i][j] + c, v); });
      }
      int total = 0, i = 0;
      for_targets(cell, [&](int64_t pixel, int64_t count) {
        for (int j = 0; j < count; ++j) places[total++] = {pixel + j, outputs[i][j]};
        ++i;
      });
      pass.epilogue.write(places, total, sums.first, sums.count);
    }
  }
};

struct Direct {
  static constexpr int kPoints = 1, kRuns = kRows, kPixels = 1;

  const Pass& pass;
  const Phase& phase;
  const int *source_stride, *target_stride;
  Grid grid{ceil_div(pass.target.height - phase.top, target_stride[0]),
            ceil_div(pass.target.width - phase.left, target_stride[1])};
  int64_t depth = pass.source.channels * std::ssize(phase.taps);

  // The source pixel under a tap, or −1 in the padding.
  DNC_INLINE int64_t under(Grid::Cell cell, const Tap& tap) const {
    const int64_t y = cell.y * source_stride[0] + tap.down;
    const int64_t x = cell.x * source_stride[1] + tap.right;
    return pass.source.holds(y, x) ? pass.source.pixel(cell.image, y, x) : -1;
  }
  template <class Visit>
  void for_sources(Grid::Cell cell, Visit visit) const {
    for (const Tap& tap : phase.taps) {
      if (const int64_t pixel = tap.fresh ? under(cell, tap) : -1; pixel >= 0) visit(pixel, 1);
    }
  }
  template <class Visit>
  void for_targets(Grid::Cell cell, Visit visit) const {
    const int64_t y = cell.y * target_stride[0] + phase.top;
    visit(pass.target.pixel(cell.image, y, cell.x * target_stride[1] + phase.left), 1);
  }
  int64_t most_sources() const { return std::ssize(phase.taps); }

  template <class Product>
  void read(Grid::Cell cell, int rows, const Operands<Product> a, const Stage stage) const {
    const int64_t channels = pass.source.channels;
    const bool in_place = phase.taps.size() == 1 && depth == a.words * Product::kPerWord;
    for (int top = 0; top < rows; top += kRows) {
      const float* runs[kRows];
      for (int r = 0; r < kRows; ++r, grid.advance(cell)) {
        float* to = stage.data + r * stage.step;
        runs[r] = top + r < rows ? to : stage.zeros;
        for (size_t t = 0; top + r < rows && t < phase.taps.size(); ++t, to += channels) {
          const int64_t pixel = under(cell, phase.taps[t]);
          const float* from = pixel < 0 ? stage.zeros : pass.data + pixel * channels;
          if (in_place) {
            runs[r] = from;
          } else {
            for_vectors<float>(
                channels, DNC_VECTOR_BODY(c, n) { store(to + c, load(from + c, n)); });
          }
        }
      }
      a.template put<kRows>([&](int r) { return runs[r]; }, a.row(top), kLine, a.units + top);
    }
  }

  void write(Grid::Cell cell, int rows, const Sums sums) const {
    Place places[kRows];
    for (int top = 0; top < rows; top += kRows) {
      const int total = std::min(kRows, rows - top);
      for (int r = 0; r < total; ++r, grid.advance(cell)) {
        const float* from = sums.data + (top + r) * sums.row_step;
        for_targets(cell, [&](int64_t pixel, int64_t) { places[r] = {pixel, from}; });
      }
      pass.epilogue.write(places, total, sums.first, sums.count);
    }
  }
};

// How a pass is cut up: blocks of rows, runs of blocks that one thread takes in turn, and, where
// blocks are fewer than threads, parts of a block's groups. Each part reads the whole block.
struct Schedule {
  int64_t rows, tiles, groups, parts, blocks, block;
  std::vector<int64_t> runs = {0};  // where each starts, and the last ends

  // Each block reads all the filters. Small blocks stay in L2; large filters are worth larger ones.
  template <class Product>
  Schedule(int64_t rows, const Layout<Product>& layout, int threads)
      : rows(rows), tiles(ceil_div(rows, kRows)), groups(ceil_div(layout.targets, layout.group)) {
    const int64_t fitting = (48 << 10) / (layout.points * std::max<int64_t>(layout.words, 1));
    const int64_t least = layout.size() > 1 << 20 ? 96 : layout.size() > 200 << 10 ? 48 : 24;
    blocks = ceil_div(rows, std::clamp<int64_t>(fitting, least, 96));
    parts = std::min(groups, std::max<int64_t>(threads / blocks, 1));
    const int64_t teams = threads / parts;
    blocks = std::min(round_up(blocks, teams), tiles);
    // Runs shrink, so that the threads finish together.
    while (runs.back() < blocks)
      runs.push_back(runs.back() + ceil_div(blocks - runs.back(), 2 * teams));
    block = ceil_div(tiles, blocks) * kRows;
  }

  int64_t first_row(int64_t index) const { return std::min(tiles * index / blocks * kRows, rows); }
};

template <class Product, class Tiling>
void run_pass(const Tiling& tiling, const float* filters, int threads) {
  constexpr int kPoints = Tiling::kPoints;
  const Pass& pass = tiling.pass;
  const Grid grid = tiling.grid;
  const int64_t rows = pass.target.batch * grid.down * grid.across;
  if (!rows) return;
  const Layout<Product> layout{kPoints, tiling.depth, pass.target.channels};
  const Schedule plan(rows, layout, threads);

  // A thread's workspace, in floats. Spare lines spread rows over the cache's sets.
  const int64_t step =
      round_up(std::max(layout.padded_depth(), pass.source.channels), kLine) + kLine;
  const int64_t row_step = kPoints * layout.group + kLine;
  const int64_t lines = Tiling::kPixels * 3 * ceil_div(layout.group, kLine) +
                        tiling.most_sources() * ceil_div(pass.source.channels, kLine);
  const int64_t sums_at = (Tiling::kRuns + 1) * step, list_at = sums_at + plan.block * row_step;
  const int64_t units_at = list_at + round_up(2 * plan.block * lines, kLine);
  const int64_t operands_at = units_at + round_up(kPoints * plan.block, kLine);
  const int64_t per_thread = operands_at + kPoints * (plan.block * layout.words + kLine);
  float* const memory = workspace<float>(threads * per_thread);

  parallel_for((plan.runs.size() - 1) * plan.parts, threads, [&](int64_t task, int thread) {
    float* const mine = memory + thread * per_thread;
    const Stage stage{mine + step, step, mine};
    const Operands<Product> a{mine + operands_at, mine + units_at, layout.words, plan.block,
                              kPoints};
    const auto list = reinterpret_cast<const char**>(mine + list_at);
    std::fill_n(mine, sums_at, 0.f);
    const int64_t run = task / plan.parts, part = task % plan.parts;
    const int64_t first_group = plan.groups * part / plan.parts;
    const int64_t groups = plan.groups * (part + 1) / plan.parts - first_group;
    const int64_t end = plan.runs[run + 1];
    for (int64_t index = plan.runs[run]; index < end; ++index) {
      const int64_t start = plan.first_row(index), stop = plan.first_row(index + 1);
      const int64_t coming = index + 1 < end ? plan.first_row(index + 2) - stop : 0;
      const int count = stop - start;
      const Grid::Cell corner = grid.cell(start);
      Grid::Cell ahead = grid.cell(stop);
      tiling.read(corner, count, a, stage);
      for (int64_t g = 0; g < groups; ++g) {
        const int64_t first = (first_group + g) * layout.group;
        const int channels = std::min(layout.group, layout.targets - first);
        // What this group's epilogue touches, and its share of the next block's source.
        Lookahead lookahead{list, list};
        Grid::Cell cell = corner;
        for (int r = 0; r < count; ++r, grid.advance(cell)) {
          tiling.for_targets(cell, [&](int64_t pixel, int64_t pixels) {
            for (; pixels > 0; --pixels)
              pass.epilogue.announce(pixel++, first, channels, lookahead);
          });
        }
        for (int64_t r = coming * g / groups; r < coming * (g + 1) / groups; ++r) {
          tiling.for_sources(ahead, [&](int64_t pixel, int64_t pixels) {
            const int64_t size = pass.source.channels;
            lookahead.add(pass.data + pixel * size, pixels * size * sizeof(float));
          });
          grid.advance(ahead);
        }
        const int64_t chunks = std::max<int64_t>(ceil_div(layout.words, kChunk), 1);
        const int64_t tiles =
            kPoints * ceil_div(channels, kTileWidth) * chunks * ceil_div(count, kRows);
        lookahead.quota = ceil_div(lookahead.end - list, tiles);
        const Sums sums{mine + sums_at, row_step, layout.group, first, channels};
        for (int point = 0; point < kPoints; ++point) {
          for (int c = 0; c < channels; c += kTileWidth) {
            multiply_panels(a, point, count, filters + layout.panel(point, first + c), channels - c,
                            sums.data + point * layout.group + c, row_step, lookahead);
          }
        }
        tiling.write(corner, count, sums);
      }
    }
    finish_streaming();
  });
}

}  // namespace

void convolve(const Arguments& args) {
  const Form form(args);
  const Tensor &source = args.tensor("source"), &target = args.tensor("target");
  const Tensor& packed = args.tensor("filters");
  const int64_t sources = source.size(3), targets = target.size(3);
  const Epilogue epilogue(args, target);
  const Pass pass{source.as<float>(), Map(source), Map(target), epilogue};
  with_any_product(form.product, [&]<class Product>() {
    if (form.tile) {
      require(sources % kLine == 0, "Winograd needs channels in multiples of 16");
      require(form.tile == 4 || std::max(source.size(1), source.size(2)) <= form.tile,
              "a small tile must hold the whole map");
      return with_scheme(form.tile, [&]<class Scheme>() {
        const int64_t size = Layout<Product>{kPointsOf<Scheme>, sources, targets}.size();
        run_pass<Product>(Winograd<Scheme>{pass}, words_of(packed, size), args.threads);
      });
    }
    const std::vector<Phase> phases = form.phases();
    const float* filters = words_of(packed, direct_size<Product>(phases, sources, targets));
    static constexpr int kOne[] = {1, 1};
    for (const Phase& phase : phases) {
      const Direct direct{pass, phase, form.backward ? kOne : form.stride,
                          form.backward ? form.stride : kOne};
      run_pass<Product>(direct, filters, args.threads);
      filters += Layout<Product>{1, direct.depth, targets}.size();
    }
  });
}

}  // namespace dnc::cpu::packed
