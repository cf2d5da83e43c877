// The products of matrix.h, and two kernels that are nothing else.
#include "matrix.h"

#include "conv_params.h"
#include "packed_product.h"
#include "rotation.h"

namespace dnc::cpu {
namespace {

using packed::kLine, packed::kStep, packed::kWide;

void with_matrix_product(int64_t index, auto body) {
  with_one_of<Float32, BFloat16, Int16, Int8, SmallInt8>(index, body);
}
static_assert(kWidestSlab <= std::min<int64_t>(4 * packed::kChunk, 512),
              "SmallInt8 must sum a slab in one go, and without overflow");

template <class Product>
constexpr bool kRotated = Product::kPerWord == 4;

template <class Product>
packed::Layout<Product> layout_of(int64_t depth, int64_t targets) {
  return {1, round_up(depth, kRotated<Product> ? 64 : kColumnRun), targets};
}

// A slab of a left operand: its rows' units, and then their words.
template <class Product>
packed::Operands<Product> operands_of(const Rows& a, const Slabs& slabs, int64_t slab) {
  float* const units = a.data + slab * kBlockRows * (1 + slabs.width / Product::kPerWord);
  return {units + kBlockRows, units, layout_of<Product>(slabs.size(slab), 0).words, kBlockRows, 1};
}

template <class Product>
void pack_panel(Matrix b, const packed::Layout<Product>& layout, float* panel) {
  alignas(64) float stage[kWidestSlab * kWide];
  float* const values = Product::kPerWord > 1 ? stage : panel + kWide;
  if (b.column_step == 1) {
    for (int64_t d = 0; d < b.rows; ++d) read_panel(b.row(d), b.columns, values + d * kWide);
  } else {
    transpose_panel(b.data, b.column_step, b.columns, b.rows, values, kWide);
  }
  std::fill(values + b.rows * kWide, values + layout.depth * kWide, 0.f);
  if constexpr (kRotated<Product>) rotate_panel(values, layout.depth);
  packed::finish_panel(layout, values, panel);
}

template <class Product>
void pack_rows(Matrix a, const packed::Operands<Product>& to) {
  constexpr int kStaged = 4 * kRows, kPitch = kWidestSlab + kLine;
  alignas(64) static constexpr float kZeros[kWidestSlab] = {};
  alignas(64) float stage[kStaged * kPitch];
  const int64_t depth = to.words * Product::kPerWord;
  for (int64_t first = 0; first < a.rows; first += kStaged) {
    Matrix part = a.some_rows(first, std::min<int64_t>(kStaged, a.rows - first));
    if (part.column_step != 1) {
      for (int64_t d = 0; d < depth; d += kWide) {
        const float* from = part.data + std::min(d, part.columns - 1) * part.column_step;
        transpose_panel(from, part.column_step, part.columns - d, part.rows, stage + d, kPitch);
      }
      part = {stage, part.rows, depth, kPitch};
    } else if (part.columns < depth) {
      for (int64_t r = 0; r < part.rows; ++r) {
        for (int64_t d = 0; d < depth; d += kStep) {
          store(stage + r * kPitch + d, load(part.row(r) + d, part.columns - d));
        }
      }
      part = {stage, part.rows, depth, kPitch};
    }
    if constexpr (kRotated<Product>) {
      for (int64_t r = 0; r < part.rows; ++r) rotate_row(part.row(r), stage + r * kPitch, depth);
      part = {stage, part.rows, depth, kPitch};
    }
    for (int top = 0; top < part.rows; top += kRows) {
      const auto run = [&](int r) { return top + r < part.rows ? part.row(top + r) : kZeros; };
      to.template put<kRows>(run, to.row(first + top), kLine, to.units + first + top);
    }
  }
}

}  // namespace

RowBlocks::RowBlocks(int64_t rows, int teams)
    : rows(rows),
      tiles(ceil_div(rows, kRows)),
      count(std::min(tiles, round_up(ceil_div(rows, kBlockRows), teams))) {}

int64_t RowBlocks::first(int64_t block) const {
  return std::min(tiles * block / count * kRows, rows);
}

int64_t Panels::size() const {
  const Slabs slabs(depth);
  int64_t words = 0;
  with_matrix_product(product, [&]<class Product>() {
    for (int64_t s = 0; s < slabs.count; ++s) {
      words += layout_of<Product>(slabs.size(s), targets).size();
    }
  });
  return words;
}

void Panels::pack(Matrix b, int64_t first, int64_t count) const {
  const Slabs slabs(depth);
  with_matrix_product(product, [&]<class Product>() {
    float* to = data;
    for (int64_t s = 0; s < slabs.count; ++s) {
      const auto layout = layout_of<Product>(slabs.size(s), targets);
      const Matrix slab = b.some_rows(slabs.first(s), slabs.size(s));
      for (int64_t c = first; c < first + count; c += kWide) {
        pack_panel(slab.some_columns(c, targets - c), layout, to + layout.panel(0, c));
      }
      to += layout.size();
    }
  });
}

int64_t Rows::size(int64_t depth) {
  const Slabs slabs(depth);
  return slabs.count * kBlockRows * (1 + slabs.width);
}

Rows& Rows::pack(Matrix a) {
  rows = a.rows, depth = a.columns;
  const Slabs slabs(depth);
  with_matrix_product(product, [&]<class Product>() {
    for (int64_t s = 0; s < slabs.count; ++s) {
      pack_rows(a.some_columns(slabs.first(s), slabs.size(s)),
                operands_of<Product>(*this, slabs, s));
    }
  });
  return *this;
}

void Rows::times(const Panels& b, int64_t first, int64_t count, Sum sum, int64_t slab) const {
  const Slabs slabs(depth);
  const char* none[1] = {};
  packed::Lookahead idle{none + 1, none + 1};
  with_matrix_product(product, [&]<class Product>() {
    const int64_t whole_slab = layout_of<Product>(Slabs(b.depth).width, b.targets).size();
    for (int64_t s = 0; s < slabs.count; ++s, sum = {sum.data, sum.step, nullptr, sum.data}) {
      const auto layout = layout_of<Product>(slabs.size(s), b.targets);
      const auto a = operands_of<Product>(*this, slabs, s);
      for (int64_t c = 0; c < count; c += packed::kTileWidth) {
        const float* panels = b.data + (slab + s) * whole_slab + layout.panel(0, first + c);
        packed::multiply_panels(a, 0, rows, panels, count - c, sum.data + c, sum.step, idle,
                                sum.bias ? sum.bias + c : nullptr,
                                sum.start ? sum.start + c : nullptr);
      }
    }
  });
}

namespace {

void pack_in_parallel(const Panels& panels, Matrix b, int threads) {
  parallel_for(ceil_div(b.columns, kColumnRun), threads, [&](int64_t run, int) {
    panels.pack(b, run * kColumnRun, std::min<int64_t>(kColumnRun, b.columns - run * kColumnRun));
  });
}

// A linear layer's weight (n, c), for its forward pass or its backward one.
DNC_KERNEL(pack_matrix) {
  const Tensor& weight = args.tensor("weight");
  const Matrix w{weight.as<float>(), weight.size(0), weight.size(1), weight.size(1)};
  const Matrix b = args.integer("backward") ? w : w.transposed();
  Panels panels{int(args.integer("product")), b.rows, b.columns};
  panels.data = packed::words_of(args.tensor("filters"), panels.size());
  pack_in_parallel(panels, b, args.threads);
}

// grad_weight (n, c) = gradᵀ·x, for grad (rows, n) and x (rows, c).
DNC_KERNEL(weight_gradient) {
  const Tensor &inputs = args.tensor("x"), &grads = args.tensor("grad");
  const int64_t rows = inputs.size(0), c = inputs.size(1), n = grads.size(1);
  require(rows > 0 && c % kColumnRun == 0, "the inputs must be whole runs of columns");
  const Matrix x{inputs.as<float>(), rows, c, c}, grad{grads.as<float>(), rows, n, n};
  float* const out = output<float>(args.tensor("grad_weight"));
  const int product = args.integer("product");
  const RowBlocks blocks(n, args.threads);
  const Slabs slabs(rows);
  const int64_t per_thread = Rows::size(slabs.width),
                shared = Panels{product, slabs.width, c}.size();
  float* const memory = workspace<float>(shared + args.threads * per_thread);
  for (int64_t s = 0; s < slabs.count; ++s) {
    const Panels b{product, slabs.size(s), c, memory};
    pack_in_parallel(b, x.some_rows(slabs.first(s), b.depth), args.threads);
    const Matrix a = grad.some_rows(slabs.first(s), b.depth).transposed();
    parallel_for(blocks.count, args.threads, [&](int64_t block, int thread) {
      float* const to = out + blocks.first(block) * c;
      Rows{product, memory + shared + thread * per_thread}
          .pack(a.some_rows(blocks.first(block), blocks.size(block)))
          .times(b, {to, c, nullptr, s ? to : nullptr});
    });
  }
}

}  // namespace
}  // namespace dnc::cpu
