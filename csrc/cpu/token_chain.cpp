// All that a transformer's or a ConvNeXt's block does to each token by itself, in one pass each
// way:
//
//   y = [residual +] [second(activation(] first([norm(] x [)]) [))]
//
// A thread takes a block of tokens through the whole chain. The hidden layer is formed a slab at a
// time, so only x and y reach memory and, for training, a trace of the activation's input.
#include <vector>

#include "activations.h"
#include "conv_params.h"
#include "layer_norm.h"
#include "matrix.h"
#include "packed.h"
#include "sample.h"

namespace dnc::cpu {
namespace {

constexpr int kStep = kLanes<float>;

enum Activation { kGelu, kTanhGelu, kQuickGelu };  // as in ops/tokens/chain.py

// Calls body(function), where function(x, derivative) is the activation.
template <class Body>
void with_activation(int64_t kind, Body body) {
  if (kind == kGelu) return body([](Floats x, Floats& slope) DNC_ALWAYS { return gelu(x, slope); });
  const float a = kind == kQuickGelu ? 1.702f : 1.5957691f, b = kind == kQuickGelu ? 0 : .07135482f;
  body([=](Floats x, Floats& slope) DNC_ALWAYS { return gated(x, a, b, slope); });
}

// The activation's input, as (slab, token, channel): float32, or bfloat16 beside narrow products.
struct Trace {
  float* data;
  int64_t tokens;
  bool narrow;

  float* row(const Slabs& slabs, int64_t slab, int64_t token) const {
    return data ? data + ((slabs.first(slab) * tokens + token * slabs.size(slab)) >> narrow) : data;
  }
  // Two vectors from channel c on. Nothing reads them soon, so they pass the caches by.
  DNC_INLINE void write(float* row, int64_t c, const Floats (&z)[2]) const {
    if (narrow)
      return stream(row + c / 2, word_of<BFloat16>([&](int v) { return z[v]; }, Floats{}));
    stream(row + c, z[0]), stream(row + c + kStep, z[1]);
  }
  DNC_INLINE void read(const float* row, int64_t c, Floats (&z)[2]) const {
    const Words first = bits_of(load(row + (c >> narrow)));
    z[0] = floats_of(narrow ? first << 16 : first);
    z[1] = narrow ? floats_of(first & 0xffff0000) : load(row + c + kStep);
  }
};

// What both passes share. `inner` is 0 without a second layer.
struct Chain {
  const float *x, *norm_weight, *norm_bias;
  int64_t tokens, inputs, inner, outputs, activation;
  float eps;
  Trace trace;
  Panels first, second;

  Chain(const Arguments& args, const Tensor& result, bool backward)
      : x(args.tensor("x").as<float>()),
        norm_weight(args.tensor("norm_weight").as<float>()),
        norm_bias(args.tensor("norm_bias").as<float>()),
        tokens(result.size(0)),
        inputs(args.integer("inputs")),
        inner(args.integer("inner")),
        outputs(result.size(1)),
        activation(args.integer("activation")),
        eps(args.real("eps")) {
    require((inputs | inner | outputs) % kColumnRun == 0, "channels must be multiples of 32");
    const Tensor& traced = args.tensor("trace");
    trace = {reinterpret_cast<float*>(output<int32_t>(traced)), tokens,
             traced.data && traced.size(1) < inner};
    require(kVectorBytes == 16 || uintptr_t(trace.data) % 64 == 0, "the trace is not aligned");
    const auto layer = [&](int index, const char* name, int64_t from, int64_t to) {
      Panels panels{int(args.integers("products").at(index)), backward ? to : from,
                    backward ? from : to};
      panels.data = packed::words_of(args.tensor(name), panels.size());
      return panels;
    };
    first = layer(0, "first", inputs, inner ? inner : outputs);
    if (inner) second = layer(1, "second", inner, outputs);
  }

  DNC_INLINE void normalise(const Standardised& token, float* to) const {
    for (int64_t c = 0; c < inputs; c += kStep) {
      store(to + c, token(c) * load(norm_weight + c) + load(norm_bias + c));
    }
  }
};

// A thread's buffers: a block's tokens at the narrow end, and a slab of its hidden layer.
struct Scratch {
  static constexpr int64_t kHiddenStep = padded(kWidestSlab);
  float *outer_words, *inner_words, *tokens, *hidden;

  Scratch(const Chain& chain, Arena& arena)
      : outer_words(arena.take(Rows::size(std::max(chain.inputs, chain.outputs)))),
        inner_words(arena.take(Rows::size(kWidestSlab))),
        tokens(arena.take(kBlockRows * chain.inputs)),
        hidden(arena.take(kBlockRows * kHiddenStep)) {}
};

// Calls body(block, scratch) for each block of tokens.
template <class Body>
void for_each_block(const Chain& chain, const RowBlocks& blocks, int threads, Body body) {
  Arena counter;
  Scratch(chain, counter);
  float* const memory = workspace<float>(threads * counter.used);
  parallel_for(blocks.count, threads, [&](int64_t block, int thread) {
    Arena arena{memory + thread * counter.used};
    body(block, Scratch(chain, arena));
    finish_streaming();
  });
}

const float* moved(const float* data, int64_t by) { return data ? data + by : nullptr; }

void activate(const Chain& chain, int64_t slab, int64_t top, int64_t rows, float* hidden) {
  const Slabs slabs(chain.inner);
  const Trace trace = chain.trace;
  const int64_t width = slabs.size(slab);
  with_activation(chain.activation, [&](auto function) {
    for (int64_t r = 0; r < rows; ++r, hidden += Scratch::kHiddenStep) {
      float* const traced = trace.row(slabs, slab, top + r);
      for (int64_t c = 0; c < width; c += 2 * kStep) {
        Floats z[] = {load(hidden + c), load(hidden + c + kStep)}, unused;
        if (traced) trace.write(traced, c, z);
        DNC_UNROLL for (int v = 0; v < 2; ++v)
            store(hidden + c + v * kStep, function(z[v], unused));
      }
    }
  });
}

DNC_KERNEL(chain_forward) {
  const Chain chain(args, args.tensor("y"), false);
  float* const y = output<float>(args.tensor("y"));
  const float* const residual = args.tensor("residual").as<float>();
  const float* const first_bias = args.tensor("first_bias").as<float>();
  const float* const second_bias = args.tensor("second_bias").as<float>();
  const RowBlocks blocks(chain.tokens, args.threads);
  for_each_block(chain, blocks, args.threads, [&](int64_t block, const Scratch& scratch) {
    const int64_t top = blocks.first(block), rows = blocks.size(block), n = chain.outputs;
    Matrix x{chain.x + top * chain.inputs, rows, chain.inputs, chain.inputs};
    if (chain.norm_weight) {
      for (int64_t r = 0; r < rows; ++r) {
        chain.normalise({x.row(r), x.columns, chain.eps}, scratch.tokens + r * x.columns);
      }
      x.data = scratch.tokens;
    }
    Rows outer{chain.first.product, scratch.outer_words};
    outer.pack(x);
    Sum result{y + top * n, n, chain.inner ? second_bias : first_bias, moved(residual, top * n)};
    if (!chain.inner) return outer.times(chain.first, result);
    const Slabs slabs(chain.inner);
    for (int64_t s = 0; s < slabs.count; ++s, result = {result.data, n, nullptr, result.data}) {
      const Sum hidden{scratch.hidden, Scratch::kHiddenStep, moved(first_bias, slabs.first(s))};
      outer.times(chain.first, slabs.first(s), slabs.size(s), hidden);
      activate(chain, s, top, rows, hidden.data);
      Rows{chain.second.product, scratch.inner_words}
          .pack({hidden.data, rows, slabs.size(s), hidden.step})
          .times(chain.second, 0, n, result, s);
    }
  });
}

// The tokens that the weights' gradients come from: each layer's input and its output's gradient.
//
// If they are not all, they are drawn by the length of y's gradient, which is divided by their
// chance. A last row then adds (Σ gradient − its estimate) ⊗ the mean input, which takes out the
// noise that is due to what all tokens have in common.
struct Sample {
  float *x, *grad_hidden, *hidden, *grad_y;
  int64_t size = 0;            // without the last row
  std::vector<Choice> places;  // for each token, its row; none if the factor is 0

  Sample(const Arguments& args, const Matrix& grad)
      : x(args.tensor("x_sample").as<float>()),
        grad_hidden(args.tensor("grad_hidden_sample").as<float>()),
        hidden(args.tensor("hidden_sample").as<float>()),
        grad_y(args.tensor("grad_y_sample").as<float>()),
        places(grad.rows) {
    if (!x) return;
    if ((size = args.tensor("x_sample").size(0)) == grad.rows) {
      for (int64_t t = 0; t < size; ++t) places[t] = {t, 1};
      return;
    }
    std::vector<double> lengths(grad.rows);
    const RowBlocks blocks(grad.rows, args.threads);
    parallel_for(blocks.count, args.threads, [&](int64_t block, int) {
      for (int64_t t = blocks.first(block); t < blocks.first(block + 1); ++t) {
        const auto square = [&](int64_t c) {
          return load(grad.row(t) + c) * load(grad.row(t) + c);
        };
        lengths[t] = std::sqrt(sum_over(grad.columns, square));
      }
    });
    const std::vector<Choice> taken = choose(std::move(lengths), size - 1);
    size = 0;
    for (const Choice& choice : taken) {
      if (choice.factor) places[choice.index] = {size++, choice.factor};
    }
  }

  // Fills the rows of `sample` (rows, width) from `size` on: zeros, and then the last row, which is
  // the columns' mean or, given their `total`, what they lack of it.
  void finish(const Tensor& sample, const float* total, int threads) const {
    if (!sample.data || sample.size(0) == std::ssize(places)) return;
    const int64_t rows = sample.size(0), width = sample.size(1);
    float *const data = sample.as<float>(), *const last = data + (rows - 1) * width;
    std::fill(data + size * width, last + width, 0.f);
    const int64_t share = round_up(ceil_div(width, threads), kColumnRun);
    parallel_for(ceil_div(width, share), threads, [&](int64_t part, int) {
      const int64_t first = part * share, end = std::min(width, first + share);
      for (const float* row = data; row < data + size * width; row += width) {
        for (int64_t c = first; c < end; c += kStep)
          store(last + c, load(last + c) + load(row + c));
      }
      for (int64_t c = first; c < end; ++c) {
        last[c] = total ? total[c] - last[c] : last[c] / std::max<int64_t>(size, 1);
      }
    });
  }
};

DNC_INLINE void add_to(float* sums, Floats value) { store(sums, load(sums) + value); }

// The hidden layer's gradient passes through the activation, and is added to `bias_sums`.
void deactivate(const Chain& chain, const Sample& sample, int64_t slab, int64_t top, int64_t rows,
                float* grad, float* bias_sums) {
  const Slabs slabs(chain.inner);
  const Trace trace = chain.trace;
  const int64_t width = slabs.size(slab);
  with_activation(chain.activation, [&](auto function) {
    for (int64_t r = 0; r < rows; ++r, grad += Scratch::kHiddenStep) {
      const float* const traced = trace.row(slabs, slab, top + r);
      const auto [place, factor] = sample.places[top + r];
      const int64_t kept = place * chain.inner + slabs.first(slab);
      for (int64_t pair = 0; pair < width; pair += 2 * kStep) {
        Floats z[2], slope;
        trace.read(traced, pair, z);
        __builtin_prefetch(traced + ((pair + 2 * width) >> trace.narrow));
        DNC_UNROLL for (int64_t v = 0, c = pair; v < 2; ++v, c += kStep) {
          const Floats value = function(z[v], slope), passed = load(grad + c) * slope;
          store(grad + c, passed), add_to(bias_sums + c, passed);
          if (!factor) continue;
          store(sample.hidden + kept + c, value);
          store(sample.grad_hidden + kept + c, passed * factor);
        }
      }
    }
  });
}

// From the gradient of the norm's output to x's, plus any `skip`. `sums` are its weight's and
// bias's.
DNC_INLINE void through_norm(const Chain& chain, const Standardised& token, float* grad,
                             const float* skip, float* grad_x, float* sums) {
  const int64_t channels = chain.inputs;
  Floats total = {}, along = {};
  for (int64_t c = 0; c < channels; c += kStep) {
    const Floats g = load(grad + c), scaled = g * load(chain.norm_weight + c), unit = token(c);
    add_to(sums + c, g * unit), add_to(sums + channels + c, g);
    store(grad + c, scaled), total += scaled, along += scaled * unit;
  }
  const float mean = sum_lanes<float>(total) / channels, slope = sum_lanes<float>(along) / channels;
  for (int64_t c = 0; c < channels; c += kStep) {
    const Floats result = (load(grad + c) - mean - token(c) * slope) * token.factor;
    store(grad_x + c, skip ? result + load(skip + c) : result);
  }
}

// `sums` gets the gradients of the norm's weight and bias, the hidden layer's bias and the last
// bias. `grad_skip` is x's gradient by another way, which is added.
DNC_KERNEL(chain_backward) {
  const Chain chain(args, args.tensor("grad_y"), true);
  const int64_t c = chain.inputs, n = chain.outputs;
  const Matrix all_grads{args.tensor("grad_y").as<float>(), chain.tokens, n, n};
  const float* const grad_skip = args.tensor("grad_skip").as<float>();
  float* const grad_x = output<float>(args.tensor("grad_x"));
  const Sample sample(args, all_grads);
  const RowBlocks blocks(chain.tokens, args.threads);
  const int64_t hidden_at = 2 * c, last_at = hidden_at + chain.inner, width = last_at + n;
  require(args.tensor("sums").size(0) == width, "the sums have other channels");
  std::vector<float> partial(blocks.count * width);
  for_each_block(chain, blocks, args.threads, [&](int64_t block, const Scratch& scratch) {
    const int64_t top = blocks.first(block), rows = blocks.size(block);
    const Matrix grad = all_grads.some_rows(top, rows);
    float* const sums = &partial[block * width];
    for (int64_t r = 0; r < rows; ++r) {
      const auto [place, factor] = sample.places[top + r];
      for (int64_t i = 0; i < n; i += kStep) {
        add_to(sums + last_at + i, load(grad.row(r) + i));
        if (factor) store(sample.grad_y + place * n + i, load(grad.row(r) + i) * factor);
      }
    }
    Rows outer{(chain.inner ? chain.second : chain.first).product, scratch.outer_words};
    outer.pack(grad);
    Sum result{scratch.tokens, c};
    if (!chain.norm_weight) result = {grad_x + top * c, c, nullptr, moved(grad_skip, top * c)};
    if (!chain.inner) outer.times(chain.first, result);
    for (int64_t s = 0; chain.inner && s < Slabs(chain.inner).count; ++s) {
      const int64_t first = Slabs(chain.inner).first(s), count = Slabs(chain.inner).size(s);
      outer.times(chain.second, first, count, {scratch.hidden, Scratch::kHiddenStep});
      deactivate(chain, sample, s, top, rows, scratch.hidden, sums + hidden_at + first);
      Rows{chain.first.product, scratch.inner_words}
          .pack({scratch.hidden, rows, count, Scratch::kHiddenStep})
          .times(chain.first, 0, c, result, s);
      result.start = result.data;
    }
    for (int64_t t = top; t < top + rows; ++t) {
      const auto [place, factor] = sample.places[t];
      if (chain.norm_weight) {
        const Standardised token(chain.x + t * c, c, chain.eps);
        if (factor) chain.normalise(token, sample.x + place * c);
        through_norm(chain, token, scratch.tokens + (t - top) * c, moved(grad_skip, t * c),
                     grad_x + t * c, sums);
      } else if (factor) {
        std::copy_n(chain.x + t * c, c, sample.x + place * c);
      }
    }
  });
  std::vector<double> totals(width);
  for (int64_t block = 0; block < blocks.count; ++block) {
    for (int64_t i = 0; i < width; ++i) totals[i] += partial[block * width + i];
  }
  float* const sums = args.tensor("sums").as<float>();
  std::copy(totals.begin(), totals.end(), sums);
  sample.finish(args.tensor("x_sample"), nullptr, args.threads);
  sample.finish(args.tensor("hidden_sample"), nullptr, args.threads);
  sample.finish(args.tensor("grad_hidden_sample"), sums + hidden_at, args.threads);
  sample.finish(args.tensor("grad_y_sample"), sums + last_at, args.threads);
}

}  // namespace
}  // namespace dnc::cpu
