// A dense convolution on packed filters, forward or backward: see packed.h for the terms.
//
// A thread takes a block of rows. It gathers or transforms them, and narrows them. Then, for one
// group of target channels at a time, it multiplies at every point, transforms the sums back, and
// hands them to the epilogue. Only the source and the target reach main memory.
#include <utility>

#include "conv_params.h"
#include "epilogue.h"
#include "packed.h"

namespace dnc::cpu::packed {
namespace {

constexpr int kRows = kTileRows;
constexpr int64_t kChunk = 4096 / kWide;  // words of a panel that stay in L1 while the rows pass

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

// A block's left operands: (point, register tile, line, kRows, kLine), so a tile is one stream.
template <class Product>
struct Operands {
  float *data, *units;  // units: (point, row)
  int64_t words, rows;
  int64_t point_step = rows * words + kLine;  // the spare line spreads the points over cache sets

  static int64_t offset(int64_t word) { return word / kLine * kRows * kLine + word % kLine; }
  float* row(int r) const { return data + r / kRows * kRows * words + r % kRows * kLine; }

  // Stores `values`, which are padded with zeros, as row r at a point.
  DNC_INLINE void put(int point, int r, const float* values) const {
    constexpr int kVectors = kLine / kStep, kPer = Product::kPerWord;
    Floats factor = {};
    if constexpr (Product::kScaled) {
      Floats squares[2 * kVectors] = {};
      for (int64_t d = 0; d < 2 * words; d += 2 * kLine) {
        DNC_UNROLL for (int v = 0; v < 2 * kVectors; ++v) {
          squares[v] += load(values + d + v * kStep) * load(values + d + v * kStep);
        }
      }
      DNC_UNROLL for (int v = 1; v < 2 * kVectors; ++v) squares[0] += squares[v];
      factor =
          broadcast(1 / (units[point * rows + r] = Product::unit(sum_lanes<float>(squares[0]))));
    }
    float* to = row(r) + point * point_step;
    for (int64_t w = 0; w < words; w += kLine, to += kRows * kLine) {
      DNC_UNROLL for (int v = 0; v < kVectors; ++v, values += kPer * kStep) {
        if constexpr (kPer == 1) {
          store(to + v * kStep, load(values));
        } else {
          store(to + v * kStep,
                floats_of(Product::pair(load(values), load(values + kStep), factor)));
        }
      }
    }
  }
};

template <class Scheme>
struct Winograd {
  static constexpr int kSide = Scheme::kFilter.kRows, kPoints = kPointsOf<Scheme>;
  static constexpr int kTile = Scheme::kOutput.kRows, kPatch = Scheme::kInput.kColumns;
  static constexpr int kGroup = group_of(kPoints);

  const Pass& pass;
  Grid grid{ceil_div(pass.target.height, kTile), ceil_div(pass.target.width, kTile)};
  int64_t depth = pass.source.channels;

  // `staged` has a row of `step` floats for each point, and one more. It starts as zeros.
  template <class Product>
  void read(Grid::Cell cell, int r, const Operands<Product>& a, float* staged, int64_t step) const {
    const float* from[kPatch][kPatch];
    const Map source = pass.source;
    DNC_UNROLL for (int i = 0; i < kPatch; ++i) {
      DNC_UNROLL for (int j = 0; j < kPatch; ++j) {
        const int64_t y = cell.y * kTile - Scheme::kHalo + i,
                      x = cell.x * kTile - Scheme::kHalo + j;
        from[i][j] = source.holds(y, x) ? pass.data + source.pixel(cell.image, y, x) * depth
                                        : staged + kPoints * step;
      }
    }
    constexpr bool kNarrow = Product::kPerWord == 2;
    const int64_t point_step = kNarrow ? step : a.point_step;
    _Pragma("GCC unroll 1") for (int64_t c = 0; c < depth; c += kStep) {
      float* to = kNarrow ? staged + c : a.row(r) + a.offset(c);
      transform<Scheme::kInput>([&](int i, int j) { return load(from[i][j] + c); },
                                [&](int, int, Floats v) { store(to, v), to += point_step; });
    }
    if constexpr (kNarrow) {
      for (int point = 0; point < kPoints; ++point) a.put(point, r, staged + point * step);
    }
  }

  // `sums` is (row, point, kGroup).
  void write(Grid::Cell cell, int rows, const float* sums, int64_t first, int count) const {
    alignas(64) float outputs[kTile][kTile][kGroup];
    Place places[kTile * kTile];
    for (int r = 0; r < rows; ++r, sums += kPoints * kGroup, grid.advance(cell)) {
      _Pragma("GCC unroll 1") for (int c = 0; c < count; c += kStep) {
        transform<Scheme::kOutput>(
            [&](int i, int j) { return load(sums + (i * kSide + j) * kGroup + c); },
            [&](int i, int j, Floats v) { store(outputs[i][j] + c, v); });
      }
      const int64_t top = cell.y * kTile, left = cell.x * kTile,
                    corner = pass.target.pixel(cell.image, top, left);
      int total = 0;
      for (int i = 0; i < std::min<int64_t>(kTile, pass.target.height - top); ++i) {
        for (int j = 0; j < std::min<int64_t>(kTile, pass.target.width - left); ++j) {
          places[total++] = {corner + i * pass.target.width + j, outputs[i][j]};
        }
      }
      pass.epilogue.write(places, total, first, count);
    }
  }
};

struct Direct {
  static constexpr int kPoints = 1, kGroup = group_of(kPoints);

  const Pass& pass;
  const Phase& phase;
  const int *source_stride, *target_stride;
  Grid grid{ceil_div(pass.target.height - phase.top, target_stride[0]),
            ceil_div(pass.target.width - phase.left, target_stride[1])};
  int64_t depth = pass.source.channels * std::ssize(phase.taps);

  template <class Product>
  void read(Grid::Cell cell, int r, const Operands<Product>& a, float* staged, int64_t step) const {
    const Map source = pass.source;
    const auto under = [&](const Tap& tap) {
      const int64_t y = cell.y * source_stride[0] + tap.down,
                    x = cell.x * source_stride[1] + tap.right;
      return source.holds(y, x) ? pass.data + source.pixel(cell.image, y, x) * source.channels
                                : staged + step;
    };
    if (phase.taps.size() == 1 && depth == a.words * Product::kPerWord) {
      return a.put(0, r, under(phase.taps[0]));
    }
    float* to = staged;
    for (const Tap& tap : phase.taps) {
      const float* from = under(tap);
      for_vectors<float>(
          source.channels, DNC_VECTOR_BODY(c, n) { store(to + c, load(from + c, n)); });
      to += source.channels;
    }
    a.put(0, r, staged);
  }

  void write(Grid::Cell cell, int rows, const float* sums, int64_t first, int count) const {
    Place places[kRows];
    for (int r = 0; r < rows; r += kRows) {
      const int total = std::min(kRows, rows - r);
      for (int i = 0; i < total; ++i, grid.advance(cell)) {
        const int64_t y = cell.y * target_stride[0] + phase.top,
                      x = cell.x * target_stride[1] + phase.left;
        places[i] = {pass.target.pixel(cell.image, y, x), sums + (r + i) * kGroup};
      }
      pass.epilogue.write(places, total, first, count);
    }
  }
};

// One chunk of one panel, and what every register tile needs to meet it.
struct Chunk {
  const float *filters, *units;
  int64_t words, sum_step;
  bool add;
  const char* ahead;  // the next chunk, fetched a little in each tile
  int64_t ahead_step;
};

template <class Product, int kCount>
DNC_INLINE void multiply_tile(const float* a, const float* units, Chunk& chunk, float* out) {
  typename Product::Sum sums[kCount][2];
  DNC_UNROLL for (int r = 0; r < kCount; ++r) sums[r][0] = sums[r][1] = typename Product::Sum{};
  const float *b = chunk.filters, *const end = b + chunk.words * kWide;
  for (; b < end; a += (kRows - 1) * kLine) {
    _Pragma("GCC unroll 1") for (int quarter = 0; quarter < 4; ++quarter) {
      __builtin_prefetch(chunk.ahead += chunk.ahead_step, 0, 2);
      DNC_UNROLL for (int w = 0; w < kLine / 4; ++w, ++a, b += kWide) {
        const Words filters[] = {bits_of(load(b)), bits_of(load(b + kStep))};
        DNC_UNROLL for (int r = 0; r < kCount; ++r) {
          uint32_t word;
          std::memcpy(&word, a + r * kLine, 4);
          Product::add(sums[r], broadcast(word), filters);
        }
      }
    }
  }
  DNC_UNROLL for (int r = 0; r < kCount; ++r, out += chunk.sum_step) {
    DNC_UNROLL for (int v = 0; v < 2; ++v) {
      Floats sum = __builtin_convertvector(sums[r][v], Floats);
      if constexpr (Product::kScaled) sum = sum * load(chunk.units + v * kStep) * units[r];
      store(out + v * kStep, chunk.add ? sum + load(out + v * kStep) : sum);
    }
  }
}

// out (rows, panel) = the rows at a point, times a panel.
template <class Product>
__attribute__((noinline)) void multiply_panel(const Operands<Product>& a, int point, int rows,
                                              const float* panel, float* out, int64_t sum_step) {
  const int64_t words = a.words,
                ahead_step = 4 * sizeof(float) * kWide / ((rows + kRows - 1) / kRows);
  const float *const data = a.data + point * a.point_step, *const units = a.units + point * a.rows;
  for (int64_t w = 0; w == 0 || w < words; w += kChunk) {
    const float* filters = panel + (1 + w) * kWide;
    const int64_t count = std::min(kChunk, words - w);
    const auto* ahead =
        reinterpret_cast<const char*>(filters + std::max<int64_t>(count, 64) * kWide);
    Chunk chunk{filters, panel, count, sum_step, w > 0, ahead, ahead_step};
    for (int r = 0; r < rows; r += kRows) {
      with_constant<kRows>(rows - r, [&]<int kCount>() __attribute__((always_inline)) {
        multiply_tile<Product, kCount>(data + r * words + w * kRows, units + r, chunk,
                                       out + r * sum_step);
      });
    }
  }
}

template <class Product, class Tiling>
void convolve(const Tiling& tiling, const float* filters, int threads) {
  constexpr int kPoints = Tiling::kPoints, kGroup = Tiling::kGroup;
  const int64_t targets = tiling.pass.target.channels;
  const int64_t rows = tiling.pass.target.batch * tiling.grid.down * tiling.grid.across;
  const Layout<Product> layout{kPoints, tiling.depth, targets};
  if (!rows) return;

  // Each block reads all the filters. Small blocks stay in L2; large filters are worth larger ones.
  const int64_t fitting = 48 * 1024 / (kPoints * std::max<int64_t>(layout.words, 1));
  const int64_t least = layout.size() > 1024 * 1024 ? 96 : 24;
  const int64_t most = std::clamp<int64_t>(fitting, least, 96);
  const int64_t groups = ceil_div(targets, kGroup);
  // With fewer blocks than threads, threads share a block's groups, and each reads the block.
  int64_t blocks = ceil_div(rows, most);
  const int64_t parts = std::min(groups, std::max<int64_t>(threads / blocks, 1));
  blocks = round_up(blocks, threads / parts);
  const int64_t tiles = ceil_div(rows, kRows), block = ceil_div(tiles, blocks) * kRows;

  const int64_t step =
      round_up(std::max(layout.padded_depth(), tiling.pass.source.channels), 2 * kLine) + kLine;
  const int64_t staged_size = (kPoints + 1) * step, sums_size = block * kPoints * kGroup;
  const int64_t units_size = round_up(kPoints * block, kLine);
  const int64_t per_thread =
      staged_size + sums_size + units_size + kPoints * (block * layout.words + kLine);
  float* const memory = workspace<float>(threads * per_thread);
  std::vector<char> started(threads);

  parallel_for(blocks * parts, threads, [&](int64_t task, int thread) {
    float *const staged = memory + thread * per_thread, *const sums = staged + staged_size;
    const Operands<Product> a{sums + sums_size + units_size, sums + sums_size, layout.words, block};
    if (!std::exchange(started[thread], true)) std::fill_n(staged, staged_size, 0.f);
    const int64_t index = task / parts, part = task % parts, start = tiles * index / blocks * kRows;
    const int count = std::min(rows, tiles * (index + 1) / blocks * kRows) - start;
    if (count <= 0) return;
    Grid::Cell cell = tiling.grid.cell(start);
    for (int r = 0; r < count; ++r, tiling.grid.advance(cell))
      tiling.read(cell, r, a, staged, step);
    for (int64_t g = groups * part / parts; g < groups * (part + 1) / parts; ++g) {
      const int64_t first = g * kGroup, channels = std::min<int64_t>(kGroup, targets - first);
      for (int point = 0; point < kPoints; ++point) {
        for (int c = 0; c < channels; c += kWide) {
          multiply_panel(a, point, count, filters + layout.panel(point, first + c),
                         sums + point * kGroup + c, kPoints * kGroup);
        }
      }
      tiling.write(tiling.grid.cell(start), count, sums, first, channels);
    }
  });
}

DNC_KERNEL(packed_conv) {
  const Form form(args);
  const Tensor &source = args.tensor("source"), &target = args.tensor("target");
  const Tensor& packed = args.tensor("filters");
  const int64_t sources = source.size(3), targets = target.size(3);
  const Epilogue epilogue(args, output<float>(target), targets);
  const Pass pass{source.as<float>(), Map(source), Map(target), epilogue};
  with_product(form.product, [&]<class Product>() {
    if (form.tile) {
      require(sources % kLine == 0, "Winograd needs channels in multiples of 16");
      require(form.tile == 4 || std::max(source.size(1), source.size(2)) <= form.tile,
              "a small tile must hold the whole map");
      return with_scheme(form.tile, [&]<class Scheme>() {
        const int64_t size = Layout<Product>{kPointsOf<Scheme>, sources, targets}.size();
        convolve<Product>(Winograd<Scheme>{pass}, words_of(packed, size), args.threads);
      });
    }
    const std::vector<Phase> phases = form.phases();
    const float* filters = words_of(packed, direct_size<Product>(phases, sources, targets));
    static constexpr int kOne[] = {1, 1};
    for (const Phase& phase : phases) {
      const Direct direct{pass, phase, form.backward ? kOne : form.stride,
                          form.backward ? form.stride : kOne};
      convolve<Product>(direct, filters, args.threads);
      filters += Layout<Product>{1, direct.depth, targets}.size();
    }
  });
}

}  // namespace
}  // namespace dnc::cpu::packed
