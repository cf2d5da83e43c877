// Self-attention over all of an image's tokens, forward and backward.
//
// A task is one head of one image. It packs the head's keys and values once, and then takes the
// queries a block at a time, so the scores never leave the cache. Backward computes them again.
#include "activations.h"
#include "conv_params.h"
#include "matrix.h"
#include "panel.h"

namespace dnc::cpu {
namespace {

constexpr int kStep = kLanes<float>;
constexpr float kFaintest = -40;  // the least power of a score, which keeps products from underflow

// qkv is (images, tokens, 3, heads, width), and the result (images, tokens, heads, width).
struct Shape {
  const float* qkv;
  int64_t images, tokens, heads, width;
  float scale;
  int product;
  int64_t channels = heads * width, score_step = padded(tokens), head_step = padded(width);
  int64_t scores = round_up(tokens, kColumnRun);  // in a row, with zeros after the last token

  explicit Shape(const Arguments& args)
      : qkv(args.tensor("qkv").as<float>()),
        images(args.tensor("qkv").size(0)),
        tokens(args.tensor("qkv").size(1)),
        heads(args.tensor("qkv").size(3)),
        width(args.tensor("qkv").size(4)),
        scale(args.real("scale")),
        product(args.integer("product")) {
    require(tokens > 0 && width > 0 && scale > 0, "attention needs tokens and a positive scale");
  }

  // Where a task's head starts in a map of `parts` times the channels.
  int64_t offset(int64_t task, int parts) const {
    return task / heads * tokens * parts * channels + task % heads * width;
  }
  // The queries, keys or values.
  Matrix part(int64_t task, int which) const {
    return {qkv + offset(task, 3) + which * channels, tokens, width, 3 * channels};
  }
  Panels panels(Arena& arena, int64_t depth, int64_t targets) const {
    return {product, depth, targets, arena.take(Panels{product, depth, targets}.size())};
  }

  // Makes a row of scores the softmax's numerators, and returns one over their sum.
  DNC_INLINE float exponentiate(float* row) const {
    std::fill(row + tokens, row + scores, row[0]);
    Floats most[2] = {load(row), load(row)}, sum = {};
    for (int64_t t = 0; t < scores; t += 2 * kStep) {
      DNC_UNROLL for (int v = 0; v < 2; ++v) most[v] = larger(load(row + t + v * kStep), most[v]);
    }
    const auto max = [](auto a, auto b) { return a > b ? a : b; };
    const float top = join_lanes<float>(larger(most[0], most[1]), max), factor = scale * kLog2e;
    Floats place;
    for (int lane = 0; lane < kStep; ++lane) place[lane] = lane;
    int64_t t = 0;
    for (; t < tokens; t += kStep) {
      Floats p = two_to(larger(broadcast(kFaintest), (load(row + t) - top) * factor));
      if (t + kStep > tokens) p = place < float(tokens - t) ? p : Floats{};
      store(row + t, p), sum += p;
    }
    for (; t < scores; t += kStep) store(row + t, Floats{});
    return 1 / sum_lanes<float>(sum);
  }

  DNC_INLINE void write_head(const float* from, float factor, float* to) const {
    for_vectors<float>(width, DNC_VECTOR_BODY(c, n) { store(to + c, load(from + c) * factor, n); });
  }
};

// Runs Head(shape, arena)(task) for every head of every image.
template <class Head, class... Maps>
void for_each_head(const Shape& shape, int threads, Maps... maps) {
  Arena counter;
  Head(shape, counter);
  float* const memory = workspace<float>(threads * counter.used);
  parallel_for(shape.images * shape.heads, threads, [&](int64_t task, int thread) {
    Arena arena{memory + thread * counter.used};
    Head(shape, arena)(task, maps...);
  });
}

struct Forward {
  const Shape& s;
  Arena& arena;
  Panels keys = s.panels(arena, s.width, s.tokens), values = s.panels(arena, s.tokens, s.width);
  Rows left{s.product, arena.take(Rows::size(std::max(s.scores, s.width)))};
  float *scores = arena.take(kBlockRows * s.score_step),
        *mixed = arena.take(kBlockRows * s.head_step);

  Forward(const Shape& s, Arena& arena) : s(s), arena(arena) {}

  void operator()(int64_t task, float* y) {
    keys.pack(s.part(task, 1).transposed());
    values.pack(s.part(task, 2));
    const RowBlocks blocks(s.tokens, 1);
    for (int64_t block = 0; block < blocks.count; ++block) {
      const int64_t first = blocks.first(block), rows = blocks.size(block);
      float factors[kBlockRows];
      left.pack(s.part(task, 0).some_rows(first, rows)).times(keys, {scores, s.score_step});
      for (int r = 0; r < rows; ++r) factors[r] = s.exponentiate(scores + r * s.score_step);
      left.pack({scores, rows, s.scores, s.score_step}).times(values, {mixed, s.head_step});
      float* const to = y + s.offset(task, 1) + first * s.channels;
      for (int r = 0; r < rows; ++r) {
        s.write_head(mixed + r * s.head_step, factors[r], to + r * s.channels);
      }
    }
  }
};

// With P the softmax and G the result's gradient: dP = G·Vᵀ, dS = scale·P·(dP − Σ P·dP), dQ = dS·K,
// dKᵀ = Qᵀ·dS and dVᵀ = Gᵀ·P. The last two are transposed, so that no matrix of scores need be.
struct Backward {
  const Shape& s;
  Arena& arena;
  Panels keys = s.panels(arena, s.width, s.tokens), values = s.panels(arena, s.width, s.tokens);
  Panels key_rows = s.panels(arena, s.tokens, s.width),
         right = s.panels(arena, kBlockRows, s.tokens);
  Rows left{s.product, arena.take(Rows::size(std::max({s.scores, s.width, int64_t{kBlockRows}})))};
  float *p = arena.take(kBlockRows * s.score_step), *ds = arena.take(kBlockRows * s.score_step);
  float *dk = arena.take(s.width * s.score_step), *dv = arena.take(s.width * s.score_step);
  float* staged = arena.take(kBlockRows * s.head_step);

  Backward(const Shape& s, Arena& arena) : s(s), arena(arena) {}

  void operator()(int64_t task, const float* grad_y, float* grad_qkv) {
    keys.pack(s.part(task, 1).transposed());
    key_rows.pack(s.part(task, 1));
    values.pack(s.part(task, 2).transposed());
    const Matrix grad{grad_y + s.offset(task, 1), s.tokens, s.width, s.channels};
    float* const out = grad_qkv + s.offset(task, 3);
    const RowBlocks blocks(s.tokens, 1);
    for (int64_t block = 0; block < blocks.count; ++block) {
      const int64_t first = blocks.first(block), rows = blocks.size(block);
      const Matrix q = s.part(task, 0).some_rows(first, rows), g = grad.some_rows(first, rows);
      left.pack(q).times(keys, {p, s.score_step});
      left.pack(g).times(values, {ds, s.score_step});
      for (int r = 0; r < rows; ++r) through_softmax(p + r * s.score_step, ds + r * s.score_step);
      left.pack({ds, rows, s.scores, s.score_step}).times(key_rows, {staged, s.head_step});
      write_staged(first, rows, out);
      accumulate(q, ds, dk, block > 0);
      accumulate(g, p, dv, block > 0);
    }
    write_transposed(dk, out + s.channels);
    write_transposed(dv, out + 2 * s.channels);
  }

  // Scores become P, and dP becomes dS.
  DNC_INLINE void through_softmax(float* row, float* grad) const {
    const float factor = s.exponentiate(row);
    std::fill(grad + s.tokens, grad + s.scores, 0.f);
    Floats sums = {};
    for (int64_t t = 0; t < s.scores; t += kStep) sums += load(row + t) * load(grad + t);
    const float mean = sum_lanes<float>(sums) * factor;
    for (int64_t t = 0; t < s.scores; t += kStep) {
      const Floats share = load(row + t) * factor;
      store(row + t, share), store(grad + t, share * s.scale * (load(grad + t) - mean));
    }
  }

  // total (width, tokens) = aᵀ·scores, or += with `add`.
  void accumulate(Matrix a, const float* scores, float* total, bool add) {
    right.depth = a.rows;
    right.pack({scores, a.rows, s.scores, s.score_step});
    const RowBlocks blocks(s.width, 1);
    for (int64_t block = 0; block < blocks.count; ++block) {
      float* const to = total + blocks.first(block) * s.score_step;
      left.pack(a.transposed().some_rows(blocks.first(block), blocks.size(block)))
          .times(right, {to, s.score_step, nullptr, add ? to : nullptr});
    }
  }

  void write_staged(int64_t first, int64_t rows, float* out) const {
    for (int r = 0; r < rows; ++r) {
      s.write_head(staged + r * s.head_step, 1, out + (first + r) * 3 * s.channels);
    }
  }

  void write_transposed(const float* total, float* out) const {
    for (int64_t first = 0; first < s.tokens; first += kBlockRows) {
      const int64_t rows = std::min<int64_t>(kBlockRows, s.tokens - first);
      for (int64_t c = 0; c < s.width; c += kPanel<float>) {
        transpose_panel(total + c * s.score_step + first, s.score_step, s.width - c, rows,
                        staged + c, s.head_step);
      }
      write_staged(first, rows, out);
    }
  }
};

DNC_KERNEL(attention_forward) {
  for_each_head<Forward>(Shape(args), args.threads, output<float>(args.tensor("y")));
}

DNC_KERNEL(attention_backward) {
  for_each_head<Backward>(Shape(args), args.threads, args.tensor("grad_y").as<const float>(),
                          output<float>(args.tensor("grad_qkv")));
}

}  // namespace
}  // namespace dnc::cpu
