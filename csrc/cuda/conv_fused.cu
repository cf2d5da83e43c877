// The fused atom convolution for any shape, on sm_80 and later. It never forms K.
//
// Both passes mix first and apply the atoms second. For 256 source pixels p, 8 target channels c
// and 9 atoms k, mma.sync leaves G[p,c,k] = Σₙ source[p,n]·A[n,c,k] in registers, with all the
// atoms of one (p, c) in one thread. Then, tap by tap, that thread adds Σₖ D[k,t]·G[p,c,k] to the
// target pixel q that p reaches, in a tile in shared memory. Backward, the same G also gives
// dD[k,t] += G[p,c,k]·X[q,c], so one product serves both gradients.
//
// Under one tap no two source pixels reach the same target, so a barrier per tap replaces atomics.
#include "cuda/conv_common.cuh"

namespace dnc {
namespace {

constexpr int kWarps = 8, kThreads = kWarps * kWarp;
constexpr int kRows = kThreads;  // source pixels in one product: two 16-row tiles for each warp
constexpr int kChannels = 8, kAtoms = 9;  // its columns
constexpr int kStageUnits = 4;            // its depth at a time: two mma steps
constexpr int kTileSide = 28, kTilePixels = kTileSide * kTileSide;  // at most

struct Range {
  int begin, size;
};

// Along one axis, tap i takes source p to target (p·scale + shift + i·step) / divisor, if whole.
struct Axis {
  int source_size, target_size, taps;
  int scale, shift, step, divisor;
  int tile, tiles;

  Axis(bool backward, int in, int out, int taps, int stride, int pad, int dilation) : taps(taps) {
    require(in + 2 * int64_t(pad) + stride < 1 << 29, "the feature map is too large");
    source_size = backward ? out : in;
    target_size = backward ? in : out;
    scale = backward ? stride : 1;
    divisor = backward ? 1 : stride;
    shift = backward ? -pad : pad;
    step = backward ? dilation : -dilation;
  }

  void split(int longest) {
    tiles = ceil_div(target_size, longest);
    tile = ceil_div(target_size, tiles);
  }

  __device__ Range targets(int index) const {
    return {index * tile, min(tile, target_size - index * tile)};
  }

  __device__ Range sources(Range targets) const {
    const int reach = (taps - 1) * step;
    const int low = targets.begin * divisor - shift - max(reach, 0);
    const int high = (targets.begin + targets.size - 1) * divisor - shift - min(reach, 0);
    const int begin = ceil_div(max(low, 0), scale);
    const int end = high < 0 ? 0 : min(high / scale + 1, source_size);
    return {begin, max(end - begin, 0)};
  }

  // Where source p lands under tap 0, relative to `targets` and not yet divided.
  __device__ int position(int p, Range targets) const {
    return p * scale + shift - targets.begin * divisor;
  }

  // The target at `position` under tap i, or a negative number.
  __device__ int target(int position, int i) const {
    position += i * step;
    if (divisor == 1) return position;
    return position % divisor ? -1 : position / divisor;
  }
};

// The source channels that feed 8 target channels, from the start of a unit. Narrow groups share a
// product, through zeros in the packed A.
template <class T>
__host__ __device__ Range feeding(const Pass<T>& pass, int octet) {
  const int targets = pass.target_channels / pass.shape.groups;
  const int sources = pass.source_channels / pass.shape.groups;
  const int last = min(octet * kChannels + kChannels, pass.target_channels) - 1;
  const int begin = octet * kChannels / targets * sources / kUnit<T> * kUnit<T>;
  return {begin, (last / targets + 1) * sources - begin};
}

// A as [octet of targets][9 atoms at a time][stage][atom][unit][target]: a stage is contiguous.
template <class T>
struct Packing {
  Pass<T> pass;
  int targets, units, items;

  explicit Packing(const Pass<T>& pass) : pass(pass), units(0) {
    targets = ceil_div(pass.target_channels, kChannels) * kChannels;
    items = ceil_div(pass.shape.num_atoms, kAtoms) * kAtoms;
    for (int octet = 0; octet < targets / kChannels; ++octet) {
      const int stages = ceil_div(feeding(pass, octet).size, kStageUnits * kUnit<T>);
      units = std::max(units, stages * kStageUnits);
    }
  }

  __device__ auto values(int target, int first, int atom) const {
    return pass.template mix<kUnit<T>>(target, feeding(pass, target / kChannels).begin + first,
                                       atom);
  }

  __device__ int place(int target, int unit, int atom) const {
    const int product = target / kChannels * (items / kAtoms) + atom / kAtoms;
    const int stage = product * (units / kStageUnits) + unit / kStageUnits;
    return ((stage * kAtoms + atom % kAtoms) * kStageUnits + unit % kStageUnits) * kChannels +
           target % kChannels;
  }
};

template <class T>
struct Params {
  Packing<T> packing;
  Axis y, x;
  int images, pixels;  // in a tile; the room for them
  int tasks;
  const Unit<T>* packed;
  Partials partials;
};

// A task is a tile of the target, for 8 channels.
struct Task {
  int octet, images;
  int64_t first_image;
  Range y, x;
  Range source_y, source_x;  // the pixels that reach it

  __device__ int sources() const { return images * source_y.size * source_x.size; }
};

template <class T>
struct Shared {
  struct Stage {
    Unit<T> pixels[kRows][kStageUnits];  // swizzled
    Unit<T> weights[kAtoms * kStageUnits * kChannels];
  } stages[2];
  int64_t offsets[kRows];  // of each row's pixel in the source, or −1
  int4 positions[kRows];   // its x and y by Axis::position; z is its image in the tile, or −1
  float warp_sums[2][kWarps][kAtoms];
  Task task;

  // The tile follows, in a size that suits the card: 8 sums for each pixel, then its 8 values of x.
  static constexpr int kPixelBytes = kChannels * (sizeof(float) + sizeof(T));
  __device__ float* sums() { return reinterpret_cast<float*>(this + 1); }
  __device__ Unit<T>* x(int pixels) {
    return reinterpret_cast<Unit<T>*>(sums() + pixels * kChannels);
  }
};

// Rows are 64 bytes, so this spreads the same unit of 8 rows over all the banks.
__device__ __forceinline__ int swizzle(int row, int unit) { return unit ^ (row >> 1 & 3); }

// The first `count` channels of a unit, and zeros after them.
template <class T>
__device__ __forceinline__ void fetch(Unit<T>& to, const T* tensor, int64_t offset, int count,
                                      bool aligned) {
  if (aligned) return ptx::copy_async(&to, count > 0 ? tensor + offset : tensor, count > 0);
#pragma unroll 1
  for (int i = 0; i < kUnit<T>; ++i) to[i] = i < count ? tensor[offset + i] : from_float<T>(0);
}

// Calls visit(index of the unit in the tile, its offset in the target, its first channel).
template <class T, class Visit>
__device__ __forceinline__ void for_each_unit(const Params<T>& p, const Task& task, Visit visit) {
  constexpr int kUnits = kChannels / kUnit<T>;
  for (int i = threadIdx.x; i < task.images * task.y.size * task.x.size * kUnits; i += kThreads) {
    const int row = i / kUnits / task.x.size, x = task.x.begin + i / kUnits % task.x.size;
    const int64_t image = task.first_image + row / task.y.size;
    const int y = task.y.begin + row % task.y.size;
    const int64_t pixel = (image * p.y.target_size + y) * p.x.target_size + x;
    const int channel = task.octet * kChannels + i % kUnits * kUnit<T>;
    visit(i, pixel * p.packing.pass.target_channels + channel, channel);
  }
}

// c += a·b. With kSplit, as three TF32 products of high and low parts, which is as exact as
// float32.
template <class T, bool kSplit>
__device__ __forceinline__ void multiply(float (&c)[4], const uint32_t (&a)[4], uint32_t b0,
                                         uint32_t b1) {
  if constexpr (!std::is_same_v<T, float>) {
    ptx::mma<T>(c, a, b0, b1);
  } else {
    const auto high = [](uint32_t v) {
      return __float_as_uint(ptx::round_to_tf32(__uint_as_float(v)));
    };
    const auto low = [&](uint32_t v) {
      return __float_as_uint(__uint_as_float(v) - __uint_as_float(high(v)));
    };
    const uint32_t a_high[4] = {high(a[0]), high(a[1]), high(a[2]), high(a[3])};
    if constexpr (kSplit) {
      // Tensor cores round their sums toward zero. Adding outside them keeps that from building up.
      const uint32_t a_low[4] = {low(a[0]), low(a[1]), low(a[2]), low(a[3])};
      float step[4] = {};
      ptx::mma<T>(step, a_low, high(b0), high(b1));
      ptx::mma<T>(step, a_high, low(b0), low(b1));
      ptx::mma<T>(step, a_high, high(b0), high(b1));
#pragma unroll
      for (int i = 0; i < 4; ++i) c[i] += step[i];
    } else {
      ptx::mma<T>(c, a_high, b0, b1);
    }
  }
}

// g[tile][k][2h + e] is G for row 32·warp + 16·tile + 8h + lane/4 and channel 2·(lane%4) + e.
using Product = float[2][kAtoms][4];

template <class T, bool kSplit>
__device__ __forceinline__ void mix(const Params<T>& p, Shared<T>& shared, int first_atom,
                                    bool busy, Product& g) {
  const Pass<T>& pass = p.packing.pass;
  const int warp = threadIdx.x / kWarp, lane = threadIdx.x % kWarp;
  const Range channels = feeding(pass, shared.task.octet);
  const Unit<T>* weights = p.packed + p.packing.place(shared.task.octet * kChannels, 0, first_atom);
  constexpr int kWeights = kAtoms * kStageUnits * kChannels, kDepth = kStageUnits * kUnit<T>;

  const auto load = [&](int index) {
    auto& stage = shared.stages[index % 2];
    const int unit = threadIdx.x % kStageUnits, channel = index * kDepth + unit * kUnit<T>;
#pragma unroll 1
    for (int row = threadIdx.x / kStageUnits; row < kRows; row += kThreads / kStageUnits) {
      const int64_t offset = shared.offsets[row];
      fetch(stage.pixels[row][swizzle(row, unit)], pass.source, offset + channels.begin + channel,
            offset < 0 ? 0 : channels.size - channel, pass.source_channels % kUnit<T> == 0);
    }
#pragma unroll 1
    for (int i = threadIdx.x; i < kWeights; i += kThreads) {
      ptx::copy_async(&stage.weights[i], weights + index * kWeights + i, true);
    }
  };

  load(0);
  for (int index = 0; index * kDepth < channels.size; ++index) {
    ptx::wait_for_copies();
    __syncthreads();
    if ((index + 1) * kDepth < channels.size) load(index + 1);
    if (!busy) continue;
    const auto& stage = shared.stages[index % 2];
#pragma unroll 1  // both steps' operands at once would spill
    for (int unit = 0; unit < kStageUnits; unit += 2) {
      uint32_t a[2][4];
#pragma unroll
      for (int tile = 0; tile < 2; ++tile) {
        const int row = warp * kWarp + tile * 16 + lane % 16;
        ptx::load_matrices(a[tile], &stage.pixels[row][swizzle(row, unit + lane / 16)]);
      }
#pragma unroll
      for (int k = 0; k < kAtoms; ++k) {
        uint32_t b[2];
        ptx::load_matrices(b, &stage.weights[(k * kStageUnits + unit) * kChannels + lane % 16]);
        multiply<T, kSplit>(g[0][k], a[0], b[0], b[1]);
        multiply<T, kSplit>(g[1][k], a[1], b[0], b[1]);
      }
    }
  }
}

template <class T>
__device__ __forceinline__ void apply_atoms(const Params<T>& p, Shared<T>& shared, int first_atom,
                                            const Product& g) {
  const Pass<T>& pass = p.packing.pass;
  const int warp = threadIdx.x / kWarp, lane = threadIdx.x % kWarp;
  const int height = shared.task.y.size, width = shared.task.x.size;
  const int atoms = min(kAtoms, pass.shape.num_atoms - first_atom);

  for (int tap = 0; tap < pass.taps(); ++tap) {
    int pairs[4];  // for each row, which pair of the tile's channels it reaches, or −1
#pragma unroll
    for (int r = 0; r < 4; ++r) {
      const int4 position = shared.positions[warp * kWarp + 8 * r + lane / 4];
      const int y = p.y.target(position.y, tap / p.x.taps),
                x = p.x.target(position.x, tap % p.x.taps);
      const bool inside = position.z >= 0 && y >= 0 && y < height && x >= 0 && x < width;
      pairs[r] = inside ? ((position.z * height + y) * width + x) * (kChannels / 2) + lane % 4 : -1;
    }
    if (pass.target) {
      float d[kAtoms];
#pragma unroll
      for (int k = 0; k < kAtoms; ++k) {
        d[k] = k < atoms ? __ldg(pass.atoms + (first_atom + k) * pass.taps() + tap) : 0;
      }
#pragma unroll
      for (int r = 0; r < 4; ++r) {
        if (pairs[r] < 0) continue;
        float2& slot = reinterpret_cast<float2*>(shared.sums())[pairs[r]];
        float2 sum = slot;
#pragma unroll
        for (int k = 0; k < kAtoms; ++k) {
          sum.x += d[k] * g[r / 2][k][r % 2 * 2];
          sum.y += d[k] * g[r / 2][k][r % 2 * 2 + 1];
        }
        slot = sum;
      }
    }
    if (pass.grad_atoms) {
      float sums[kAtoms] = {};
#pragma unroll
      for (int r = 0; r < 4; ++r) {
        if (pairs[r] < 0) continue;
        const Vector<T, 2> x = reinterpret_cast<const Vector<T, 2>*>(shared.x(p.pixels))[pairs[r]];
#pragma unroll
        for (int k = 0; k < kAtoms; ++k) {
          sums[k] += to_float(x[0]) * g[r / 2][k][r % 2 * 2];
          sums[k] += to_float(x[1]) * g[r / 2][k][r % 2 * 2 + 1];
        }
      }
      const LaneSum sum = warp_sum_each(sums);
      if (sum.index >= 0) shared.warp_sums[tap % 2][warp][sum.index] = sum.value;
    }
    __syncthreads();
    if (pass.grad_atoms && threadIdx.x < atoms) {
      float sum = 0;
#pragma unroll
      for (int w = 0; w < kWarps; ++w) sum += shared.warp_sums[tap % 2][w][threadIdx.x];
      // No other thread adds here. The atomic only saves waiting for the old value.
      atomicAdd(p.partials.row(blockIdx.x) + (first_atom + threadIdx.x) * pass.taps() + tap, sum);
    }
  }
}

template <class T>
__device__ __forceinline__ void begin_task(const Params<T>& p, Shared<T>& shared, int index) {
  const Pass<T>& pass = p.packing.pass;
  __syncthreads();
  if (threadIdx.x == 0) {
    const int octets = p.packing.targets / kChannels;
    const int tile = index / octets, row = tile / p.x.tiles;
    const int64_t first = int64_t(row / p.y.tiles) * p.images;
    const int images = min(int64_t(p.images), pass.shape.batch - first);
    const Range y = p.y.targets(row % p.y.tiles), x = p.x.targets(tile % p.x.tiles);
    shared.task = {index % octets, images, first, y, x, p.y.sources(y), p.x.sources(x)};
  }
  __syncthreads();
  for_each_unit(p, shared.task, [&](int index, int64_t offset, int channel) {
    const int count = pass.target_channels - channel;
    float* sums = shared.sums() + index * kUnit<T>;
#pragma unroll
    for (int i = 0; i < kUnit<T>; ++i)
      sums[i] = pass.bias && i < count ? __ldg(pass.bias + channel + i) : 0;
    if (pass.grad_atoms)
      fetch(shared.x(p.pixels)[index], pass.x, offset, count, pass.target_channels % kUnit<T> == 0);
  });
}

// Makes the task's source pixels from `first` on the rows of the next products.
template <class T>
__device__ __forceinline__ void locate_rows(const Params<T>& p, Shared<T>& shared, int first) {
  const Task& task = shared.task;
  const int i = first + threadIdx.x, row = i / task.source_x.size;
  const int image = i < task.sources() ? row / task.source_y.size : -1;
  const int y = task.source_y.begin + row % task.source_y.size;
  const int x = task.source_x.begin + i % task.source_x.size;
  const int64_t pixel = ((task.first_image + image) * p.y.source_size + y) * p.x.source_size + x;
  shared.offsets[threadIdx.x] = image < 0 ? -1 : pixel * p.packing.pass.source_channels;
  shared.positions[threadIdx.x] =
      make_int4(p.x.position(x, task.x), p.y.position(y, task.y), image, 0);
  __syncthreads();
}

template <class T>
__device__ __forceinline__ void store_tile(const Params<T>& p, Shared<T>& shared) {
  const Pass<T>& pass = p.packing.pass;
  for_each_unit(p, shared.task, [&](int index, int64_t offset, int channel) {
    const float* sums = shared.sums() + index * kUnit<T>;
    const int count = min(pass.target_channels - channel, kUnit<T>);
    if (pass.target_channels % kUnit<T> == 0 && count > 0) {
      Unit<T> values;
#pragma unroll
      for (int i = 0; i < kUnit<T>; ++i) values[i] = from_float<T>(sums[i]);
      *reinterpret_cast<Unit<T>*>(pass.target + offset) = values;
    } else {
      for (int i = 0; i < count; ++i) pass.target[offset + i] = from_float<T>(sums[i]);
    }
  });
}

// Float32 needs too many registers for a second block.
template <class T>
constexpr int kBlocksPerMultiprocessor = sizeof(T) == 2 ? 2 : 1;

template <class T, bool kSplit>
__global__ void __launch_bounds__(kThreads, kBlocksPerMultiprocessor<T>)
    fused(const __grid_constant__ Params<T> p) {
  Shared<T>& shared = *shared_memory<Shared<T>>();
  const Pass<T>& pass = p.packing.pass;
  if (pass.grad_atoms) {
    for (int i = threadIdx.x; i < p.partials.width; i += kThreads)
      p.partials.row(blockIdx.x)[i] = 0;
  }
  for (int index = blockIdx.x; index < p.tasks; index += gridDim.x) {
    begin_task(p, shared, index);
    for (int first = 0; first < shared.task.sources(); first += kRows) {
      locate_rows(p, shared, first);
      for (int atom = 0; atom < pass.shape.num_atoms; atom += kAtoms) {
        Product g = {};
        mix<T, kSplit>(p, shared, atom, shared.offsets[threadIdx.x / kWarp * kWarp] >= 0, g);
        apply_atoms(p, shared, atom, g);
      }
    }
    ptx::wait_for_copies();  // of x, if no source reaches this tile
    if (pass.target) store_tile(p, shared);
  }
}

template <class T, bool kSplit>
void run(const Arguments& args) {
  const Pass<T> pass(args);
  const ConvShape& s = pass.shape;
  Axis y(pass.backward, s.in_h, s.out_h, s.kernel_h, s.stride_h, s.pad_h, s.dilation_h);
  Axis x(pass.backward, s.in_w, s.out_w, s.kernel_w, s.stride_w, s.pad_w, s.dilation_w);
  const int64_t source_pixels = int64_t(y.source_size) * x.source_size;
  require(source_pixels < 1 << 30, "the feature map is too large");
  // A second block on each multiprocessor, if that leaves each of them half a tile or more. The
  // driver keeps 1 KB for a block.
  const auto room = [&](int blocks) {
    const int bytes = (max_shared_bytes(args) + 1024) / blocks - 1024;
    return std::min((bytes - int(sizeof(Shared<T>))) / Shared<T>::kPixelBytes, kTilePixels);
  };
  const int resident =
      room(kBlocksPerMultiprocessor<T>) >= kTilePixels / 2 ? kBlocksPerMultiprocessor<T> : 1;
  const int pixels = room(resident);
  x.split(kTileSide);
  y.split(pixels / x.tile);
  // Small maps share a tile, to fill the product's rows.
  const int images = std::clamp<int>(kRows / source_pixels, 1, pixels / (y.tile * x.tile));

  const Packing<T> packing(pass);
  const int64_t tasks =
      ceil_div(s.batch, images) * y.tiles * x.tiles * (packing.targets / kChannels);
  require(tasks < 1 << 30, "the input is too large");
  const int64_t blocks = std::min<int64_t>(tasks, resident * multiprocessors(args));
  Workspace workspace(args);
  auto* packed = workspace.take<Unit<T>>(packed_units(packing));
  const Partials partials(pass, blocks, workspace);
  if (!workspace.ready()) return;

  pack<T>(args, packing, packed, std::is_same_v<T, float> && !kSplit);
  launch(fused<T, kSplit>, blocks, kThreads, sizeof(Shared<T>) + pixels * Shared<T>::kPixelBytes,
         args, Params<T>{packing, y, x, images, pixels, int(tasks), packed, partials});
  partials.sum_into(pass.grad_atoms, args);
}

}  // namespace

DNC_KERNEL(conv_fused) {
  const DType dtype = args.tensor("x").dtype;
  if (dtype == DType::kFloat32 && !args.integer("tf32")) return run<float, true>(args);
  dispatch_float(dtype, [&]<class T>() { run<T, false>(args); });
}

}  // namespace dnc
