// The dense 3×3 atom convolution on Hopper, by composed weights, with stride 1 or 2.
//
// TMA loads a tile of pixels with its halo, once. A tap is then only an offset in wgmma's
// descriptor, so no value is copied or touched by a thread on its way to the tensor cores.
// - `convolve` gives y or dX from K = A·D, which stays in shared memory if it fits.
// - `correlate` sums dK in registers for the block's whole life and applies Aᵀ at the end, so dK
//   never reaches memory. It needs transposed operands, which TF32 does not have.
// With stride 2, x is four planes, by the parity of row and column. Each has its own taps, and
// meets y with stride 1.
#include "cuda/pipeline.cuh"

namespace dnc {
namespace {

// A tile is 14 rows of 8 pixels, where a row may come from several images side by side.
constexpr int kTileRows = 14, kTilePixels = 8 * kTileRows, kTileBytes = kTilePixels * kSliceBytes;
constexpr int kBlockChannels = 64;

// Tiles over y, and over each plane of x.
struct Tiling {
  int images, columns;  // their product is 8
  int across, down, count = INT32_MAX;

  explicit Tiling(const ConvShape& s) : down(ceil_div(s.out_h, kTileRows)) {
    require(s.batch * down * ceil_div(s.out_w, 8) < 1 << 30, "the input is too large");
    for (int i = 1; i <= 8; i *= 2) {
      const int64_t tiles = ceil_div(s.batch, i) * down * ceil_div(s.out_w, 8 / i);
      if (tiles < count) images = i, count = tiles;
    }
    columns = 8 / images;
    across = ceil_div(s.out_w, columns);
  }

  // In a tile with its halo.
  __host__ __device__ int column_pitch() const { return images * kSliceBytes; }
  __host__ __device__ int row_pitch() const { return (columns + 2) * column_pitch(); }
  __host__ __device__ int halo_bytes() const { return (kTileRows + 2) * row_pitch(); }

  // (channel, image, x, y) of a tile. One past the last lies outside the batch, and reads zeros.
  [[maybe_unused]] __device__ int4 corner(int tile, int channel, int halo) const {
    return make_int4(channel, tile / across / down * images, tile % across * columns - halo,
                     tile / across % down * kTileRows - halo);
  }

  template <class T>
  void map_x(CUtensorMap* maps, const Arguments& args, const Pass<T>& pass, int halo) const {
    const ConvShape& s = pass.shape;
    for (int i = 0; i < s.stride_h * s.stride_h; ++i) {
      const Plane<T> plane = {pass.x,        s.batch,    s.in_h, s.in_w,
                              s.in_channels, s.stride_h, i / 2,  i % 2};
      maps[i] = tensor_map(args, plane, kTileRows + 2 * halo, columns + 2 * halo, images);
    }
  }

  template <class T>
  CUtensorMap map_grad_y(const Arguments& args, const Pass<T>& pass) const {
    const ConvShape& s = pass.shape;
    const Plane<T> plane = {pass.source, s.batch, s.out_h, s.out_w, s.out_channels, 1, 0, 0};
    return tensor_map(args, plane, kTileRows + 2, columns + 2, images);
  }
};

// Along one axis, tap a reads x's plane (a + 1) % stride. It meets the source this many pixels
// from the start of the halo.
[[maybe_unused]] __device__ __forceinline__ int tap_offset(int a, int stride, bool backward) {
  const int forward = stride == 1 ? a : min(a, 1);
  return backward ? 2 - forward : forward;
}

template <class Visit>
__device__ __forceinline__ void for_each_tap(int plane, int stride, Visit visit) {
#pragma unroll 1
  for (int a = (plane / 2 + 1) & (stride - 1); a < 3; a += stride) {
#pragma unroll 1
    for (int b = (plane % 2 + 1) & (stride - 1); b < 3; b += stride) visit(a, b);
  }
}

constexpr int kBlockPairs = kBlockChannels * kBlockChannels;

// What the two kernels read, in blocks of 64 channels that are padded with zeros. Either may be
// null.
template <class T>
struct Weights {
  Pass<T> pass;
  int target_blocks, source_blocks, slices;
  // K as [64 targets][slice][tap] blocks of weights.
  Unit<T>* composed;
  // A as [64 inputs][64 outputs][atom][output / 8][input][output % 8]: the order in which the
  // threads of `correlate` hold dK.
  float* coefficients;

  Weights(const Pass<T>& pass, Workspace& workspace)
      : pass(pass),
        target_blocks(ceil_div(pass.target_channels, kBlockChannels)),
        source_blocks(ceil_div(pass.source_channels, kBlockChannels)),
        slices(ceil_div(pass.source_channels, kSlice<T>)) {
    require(pairs() * std::max(pass.shape.num_atoms, 9) <= INT32_MAX,
            "the layer has too many coefficients");
    composed =
        pass.target ? workspace.take<Unit<T>>(target_blocks * slices * 9 * kWeightUnits) : nullptr;
    coefficients =
        pass.grad_atoms ? workspace.take<float>(pairs() * pass.shape.num_atoms) : nullptr;
  }

  int64_t pairs() const { return int64_t(target_blocks) * source_blocks * kBlockPairs; }

  __device__ Unit<T>* block(int target_block, int slice, int tap) const {
    return composed + ((target_block * slices + slice) * 9 + tap) * kWeightUnits;
  }
};

// A thread for each pair of channels. A warp has 8 sources of 4 targets, so that it reads and
// writes whole sectors in either direction.
template <class T>
__global__ void __launch_bounds__(kWarpgroup) prepare(const __grid_constant__ Weights<T> w) {
  ptx::let_next_kernel_start();
  const Pass<T>& pass = w.pass;
  const int m = pass.shape.num_atoms, index = blockIdx.x * kWarpgroup + threadIdx.x;
  const int block = index / kBlockPairs, place = index % kBlockPairs;
  const int target = block / w.source_blocks * kBlockChannels + place / 8 % kBlockChannels;
  const int source = block % w.source_blocks * kBlockChannels + place / 512 * 8 + place % 8;
  const bool exists = target < pass.target_channels && source < pass.source_channels;
  const int n = pass.backward ? source : target, c = pass.backward ? target : source;
  const float* mix = pass.coefficients + (n * pass.shape.in_channels + c) * m;

  float taps[9] = {};
  for (int first = 0; first < m; first += 9) {
    float a[9];
#pragma unroll
    for (int k = 0; k < 9; ++k) a[k] = exists && first + k < m ? __ldg(mix + first + k) : 0;
#pragma unroll
    for (int k = 0; k < 9; ++k) {
      const bool real = first + k < m;
      if (real && w.coefficients)
        w.coefficients[(block * m + first + k) * kBlockPairs + place] = a[k];
#pragma unroll
      for (int tap = 0; tap < 9; ++tap)
        taps[tap] += a[k] * (real ? __ldg(pass.atoms + 9 * (first + k) + tap) : 0);
    }
  }
  if (!w.composed || source >= w.slices * kSlice<T>) return;
  // A consumer's two rows are neighbouring channels, so that a warp stores whole 32-byte sectors.
  const int row = target % kBlockChannels / 16 * 16 + target % 2 * 8 + target % 16 / 2;
  Unit<T>* unit = w.block(target / kBlockChannels, source / kSlice<T>, 0) +
                  weight_place(row, source % kSlice<T> / kUnit<T>);
#pragma unroll
  for (int tap = 0; tap < 9; ++tap) {
    const float value = sizeof(T) == 4 ? ptx::round_to_tf32(taps[tap]) : taps[tap];
    unit[tap * kWeightUnits][source % kUnit<T>] = from_float<T>(value);
  }
}

// Two consumer warpgroups take a tile each and share the weights. One more warp produces.
template <class T>
struct Convolve {
  static constexpr int kThreads = 2 * kWarpgroup + kWarp;
  struct Barriers {
    RingBarriers pixels, weights;
  };

  CUtensorMap sources[4];
  Weights<T> packed;
  Tiling tiling;
  int pixel_slots, weight_slots;

  __device__ int stride() const { return packed.pass.shape.stride_h; }
  // The ring then holds all of the block's weights, and is filled only once.
  __device__ bool resident() const { return weight_slots == 9 * packed.slices; }

  __device__ __forceinline__ void produce(Ring pixels, Ring weights) const {
    for (int tile = 2 * blockIdx.y; tile < tiling.count; tile += 2 * gridDim.y) {
      for (int plane = 0; plane < stride() * stride(); ++plane) {
        for (int slice = 0; slice < packed.slices; ++slice) {
          for (int group = 0; group < 2; ++group) {
            pixels.claim(pixels.bytes);
            ptx::copy_box(pixels.buffer(), &sources[packed.pass.backward ? 0 : plane],
                          tiling.corner(tile + group, slice * kSlice<T>, 1), pixels.full());
            pixels.advance();
          }
          if (resident() && tile != 2 * blockIdx.y) continue;
          ptx::wait_for_previous_kernel();
          for_each_tap(plane, stride(), [&](int a, int b) {
            weights.push(packed.block(blockIdx.x, slice, 3 * a + b), kWeightBytes);
          });
        }
      }
    }
  }

  __device__ __forceinline__ void consume(Ring pixels, Ring weights, int group) const {
    const bool backward = packed.pass.backward;
    // A wait tells phases apart only by parity, so each group also sees the other's slots fill.
    const auto skip = [&] {
      pixels.wait();
      pixels.release();
      pixels.advance();
    };
    float sums[kTilePixels / 2] = {};
    for (int tile = 2 * blockIdx.y; tile < tiling.count; tile += 2 * gridDim.y) {
      if (resident()) weights.parity = 0;
      bool accumulate = false;
      for (int plane = 0; plane < stride() * stride(); ++plane) {
        for (int slice = 0; slice < packed.slices; ++slice) {
          if (group == 1) skip();
          pixels.wait();
          bool pending = false;
          for_each_tap(plane, stride(), [&](int a, int b) {
            const int offset = tap_offset(a, stride(), backward) * tiling.row_pitch() +
                               tap_offset(b, stride(), backward) * tiling.column_pitch();
            weights.wait();
            multiply_slice<T, kTilePixels>(sums, weights.buffer(), pixels.buffer() + offset,
                                           tiling.row_pitch(), accumulate);
            ptx::wgmma_wait<1>();
            if (pending) weights.release_previous();
            weights.advance();
            accumulate = pending = true;
          });
          ptx::wgmma_wait<0>();
          ptx::wgmma_collect(sums);
          weights.release_previous();
          pixels.release();
          pixels.advance();
          if (group == 0) skip();
        }
        // Forward, the planes of x add up to one tile of y. Backward, each is a tile of dX.
        if (backward || plane == stride() * stride() - 1) {
          store(sums, tile + group, backward ? plane : 0, backward ? stride() : 1);
          accumulate = false;
        }
      }
    }
  }

  __device__ __forceinline__ void store(const float (&sums)[kTilePixels / 2], int tile, int plane,
                                        int spacing) const {
    const Pass<T>& pass = packed.pass;
    const int height = pass.backward ? pass.shape.in_h : pass.shape.out_h;
    const int width = pass.backward ? pass.shape.in_w : pass.shape.out_w;
    const int channel = blockIdx.x * kBlockChannels + threadIdx.x % kWarpgroup / 4 * 2;
    if (channel >= pass.target_channels) return;
    const float bias[2] = {pass.bias ? pass.bias[channel] : 0,
                           pass.bias ? pass.bias[channel + 1] : 0};
    const int4 corner = tiling.corner(tile, 0, 0);
    const int top = corner.w * spacing + plane / 2;
#pragma unroll
    for (int e = 0; e < 2; ++e) {
      const int pixel = threadIdx.x % 4 * 2 + e;
      const int64_t image = corner.y + pixel % tiling.images;
      const int x = (corner.z + pixel / tiling.images) * spacing + plane % 2;
      if (image >= pass.shape.batch || x >= width) continue;
      T* to = pass.target + ((image * height + top) * width + x) * pass.target_channels + channel;
#pragma unroll
      for (int j = 0; j < kTileRows; ++j, to += int64_t(spacing) * width * pass.target_channels) {
        const Vector<T, 2> pair = {from_float<T>(sums[4 * j + e] + bias[0]),
                                   from_float<T>(sums[4 * j + 2 + e] + bias[1])};
        if (top + j * spacing < height) *reinterpret_cast<Vector<T, 2>*>(to) = pair;
      }
    }
  }

  __device__ __forceinline__ void run() const {
    Barriers* barriers = shared_memory<Barriers>();
    const Ring pixels = {&barriers->pixels, shared_buffers<Barriers>(), tiling.halo_bytes(),
                         pixel_slots};
    const Ring weights = {&barriers->weights, pixels.buffers + pixel_slots * pixels.bytes,
                          kWeightBytes, weight_slots};
    if (threadIdx.x == 0) {
      barriers->pixels.init(pixel_slots, 8);
      barriers->weights.init(weight_slots, 8);
    }
    __syncthreads();
    const int group = warp_index() / 4;
    if (group < 2) {
      consume(pixels, weights, group);
    } else if (threadIdx.x % kWarp == 0) {
      produce(pixels, weights);
    }
  }
};

// A block has 64 inputs and 64 outputs. Warpgroup a sums the three taps of kernel row a.
template <class T, int kStride>
struct Correlate {
  static constexpr int kThreads = 3 * kWarpgroup + kWarp, kPlanes = kStride * kStride;
  static constexpr int kAtomBytes = kBlockPairs * sizeof(float);

  CUtensorMap x[kPlanes], grad_y;
  Weights<T> packed;
  Tiling tiling;
  Partials partials;
  int slots;

  // A stage holds a tile of each plane of x, then the tile of dY with its halo.
  __host__ __device__ int stage_bytes() const { return kPlanes * kTileBytes + tiling.halo_bytes(); }
  __device__ int stage_atoms() const { return stage_bytes() / kAtomBytes; }

  __device__ __forceinline__ void produce(Ring ring) const {
    const int input = blockIdx.x / packed.source_blocks * kBlockChannels;
    const int output = blockIdx.x % packed.source_blocks * kBlockChannels;
    for (int tile = blockIdx.y; tile < tiling.count; tile += gridDim.y, ring.advance()) {
      ring.claim(ring.bytes);
      for (int plane = 0; plane < kPlanes; ++plane) {
        ptx::copy_box(ring.buffer() + plane * kTileBytes, &x[plane], tiling.corner(tile, input, 0),
                      ring.full());
      }
      ptx::copy_box(ring.buffer() + kPlanes * kTileBytes, &grad_y, tiling.corner(tile, output, 1),
                    ring.full());
    }
    // A follows the last tile through the same ring.
    ptx::wait_for_previous_kernel();
    const int m = packed.pass.shape.num_atoms;
    for (int first = 0; first < m; first += stage_atoms()) {
      ring.push(packed.coefficients + (blockIdx.x * m + first) * kBlockPairs,
                min(stage_atoms(), m - first) * kAtomBytes);
    }
  }

  // sums[32·i + …] is the 64 × 64 block of dK for tap (a, 2 − i).
  __device__ __forceinline__ void consume(Ring ring, int a) const {
    const int row_pitch = tiling.row_pitch(), column_pitch = tiling.column_pitch();
    float sums[96] = {};
    ptx::wgmma_collect(sums);
    for (int tile = blockIdx.y; tile < tiling.count; tile += gridDim.y, ring.advance()) {
      const char* planes = ring.buffer() + (a + 1) % kStride * kStride * kTileBytes;
      const char* grads =
          ring.buffer() + kPlanes * kTileBytes + tap_offset(a, kStride, true) * row_pitch;
      ring.wait();
      ptx::wgmma_fence();
#pragma unroll
      for (int row = 0; row < kTileRows; row += 2) {
        const auto inputs = [&](int b) {
          return pixel_descriptor(planes + (b + 1) % kStride * kTileBytes + row * 1024, 1024);
        };
        const auto outputs = [&](int b) {
          return pixel_descriptor(
              grads + row * row_pitch + tap_offset(b, kStride, true) * column_pitch, row_pitch,
              column_pitch);
        };
        if constexpr (kStride == 1) {
          ptx::wgmma_transposed<T, 192>(sums, inputs(2), outputs(2), true);
        } else {
#pragma unroll
          for (int b = 0; b < 3; ++b)
            ptx::wgmma_transposed<T, 64>(sums + 32 * (2 - b), inputs(b), outputs(b), true);
        }
      }
      ptx::wgmma_commit();
      ptx::wgmma_wait<0>();
      ring.release(kWarp);
    }
    ptx::wgmma_collect(sums);
    contract(sums, ring, a);
  }

  __device__ __forceinline__ void contract(const float (&sums)[96], Ring ring, int a) const {
    const int warp = threadIdx.x / kWarp % 4, lane = threadIdx.x % kWarp;
    const int m = packed.pass.shape.num_atoms;
    float* row = partials.row((blockIdx.y * gridDim.x + blockIdx.x) * 4 + warp) + 3 * a;
#pragma unroll 1
    for (int first = 0; first < m; first += stage_atoms(), ring.advance()) {
      ring.wait();
      const float2* pairs = reinterpret_cast<const float2*>(ring.buffer()) + warp * 64 + lane;
#pragma unroll 1
      for (int atom = first; atom < min(first + stage_atoms(), m); ++atom) {
        float taps[3] = {};
#pragma unroll
        for (int i = 0; i < 16; ++i) {  // i = 2j + h
          const float2 pair = pairs[i / 2 * (kBlockPairs / 16) + i % 2 * kWarp];
#pragma unroll
          for (int b = 0; b < 3; ++b) {
            taps[b] += pair.x * sums[32 * (2 - b) + 2 * i];
            taps[b] += pair.y * sums[32 * (2 - b) + 2 * i + 1];
          }
        }
        const LaneSum sum = warp_sum_each(taps);
        if (sum.index >= 0) row[9 * atom + sum.index] = sum.value;
        pairs += kBlockPairs / 2;
      }
      ring.release_each_lane();
    }
  }

  __device__ __forceinline__ void run() const {
    const Ring ring = {shared_memory<RingBarriers>(), shared_buffers<RingBarriers>(), stage_bytes(),
                       slots};
    if (threadIdx.x == 0) ring.barriers->init(slots, 3 * kWarpgroup);
    __syncthreads();
    const int group = warp_index() / 4;
    if (group < 3) {
      consume(ring, group);
    } else if (threadIdx.x % kWarp == 0) {
      produce(ring);
    }
  }
};

template <class T>
void convolve(const Arguments& args, const Weights<T>& packed, const Tiling& tiling) {
  Convolve<T> kernel = {.packed = packed, .tiling = tiling};
  // Weights come first, if they leave room for three tiles; otherwise they stream past four.
  const int room = max_shared_bytes(args) - kSharedOverhead, weights = 9 * packed.slices;
  const bool resident =
      weights <= kMaxSlots && weights * kWeightBytes + 3 * tiling.halo_bytes() <= room;
  kernel.weight_slots =
      resident ? weights
               : std::clamp((room - 4 * tiling.halo_bytes()) / kWeightBytes, 8, kMaxSlots);
  kernel.pixel_slots = (room - kernel.weight_slots * kWeightBytes) / tiling.halo_bytes();
  if (packed.pass.backward) {
    kernel.sources[0] = tiling.map_grad_y(args, packed.pass);
  } else {
    tiling.map_x(kernel.sources, args, packed.pass, 1);
  }
  const int blocks = packed.target_blocks;
  launch_hopper(
      kernel,
      Grid(blocks, std::clamp(multiprocessors(args) / blocks, 1, ceil_div(tiling.count, 2))),
      kernel.pixel_slots * tiling.halo_bytes() + kernel.weight_slots * kWeightBytes, args);
}

template <class T, int kStride>
void correlate(const Arguments& args, const Weights<T>& packed, const Tiling& tiling, Grid grid,
               const Partials& partials) {
  Correlate<T, kStride> kernel = {.grad_y = tiling.map_grad_y(args, packed.pass),
                                  .packed = packed,
                                  .tiling = tiling,
                                  .partials = partials};
  tiling.map_x(kernel.x, args, packed.pass, 0);
  kernel.slots = (max_shared_bytes(args) - kSharedOverhead) / kernel.stage_bytes();
  launch_hopper(kernel, grid, kernel.slots * kernel.stage_bytes(), args);
  partials.sum_into(packed.pass.grad_atoms, args);
}

// Each launch but the first starts early, so `correlate` takes over each multiprocessor as soon as
// `convolve` leaves it.
template <class T>
void run(const Arguments& args) {
  const Pass<T> pass(args);
  const ConvShape& s = pass.shape;
  require(is_plain_3x3<T>(s) && s.stride_h <= std::min({2, s.in_h, s.in_w}),
          "the tiled kernel cannot run this shape");
  require(sizeof(T) == 2 || !pass.grad_atoms, "the tiled kernel has no atom gradient in TF32");
  const Tiling tiling(s);
  Workspace workspace(args);
  const Weights<T> packed(pass, workspace);
  const int blocks = packed.target_blocks * packed.source_blocks;
  const Grid grid(blocks, std::clamp(multiprocessors(args) / blocks, 1, tiling.count));
  const Partials partials(pass, grid.x * grid.y * 4, workspace);
  if (!workspace.ready()) return;

  launch(prepare<T>, packed.pairs() / kWarpgroup, kWarpgroup, 0, args, packed);
  if (pass.target) convolve(args, packed, tiling);
  if constexpr (sizeof(T) == 2) {
    if (pass.grad_atoms)
      (s.stride_h == 1 ? correlate<T, 1> : correlate<T, 2>)(args, packed, tiling, grid, partials);
  }
}

}  // namespace

DNC_KERNEL(conv_tiled) {
  require_hopper(args);
  dispatch_float(args.tensor("x").dtype, [&]<class T>() { run<T>(args); });
}

}  // namespace dnc
