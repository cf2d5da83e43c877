// The fused atom convolution on Hopper, for dense 3×3 layers with stride 1. It never forms K.
//
// As in conv_fused.cu, one product G[p,c,k] = Σₙ source[p,n]·A[n,c,k] serves a whole pass. Here
// wgmma computes its transpose, with the pixels so ordered that a thread receives a 7×7 patch of
// one channel, for two atoms. A tap's shift is then a choice of register, and applying the atoms
// is nothing but multiply-adds. The four lanes that share a channel hold four small images, or the
// quadrants of a 14×14 tile, mirrored so that every lane finds its neighbours past row and
// column 6.
//
// The pixels stay in shared memory while A streams past. Two warpgroups take turns, so that one
// applies atoms while the other has the tensor cores.
#include "cuda/pipeline.cuh"

namespace dnc {
namespace {

constexpr int kSide = 7, kTileSide = 2 * kSide;
constexpr int kRows = 200;  // 4 patches of 49 pixels, rounded up to wgmma's 8
constexpr int kPixelBytes = kRows * kSliceBytes;
constexpr int kStreams = 32;  // channels that a warpgroup works on at a time

// Tiles overlap by two pixels, since a tile's edge lacks neighbours unless it is the image's edge.
constexpr int kTileStep = kTileSide - 2;
int tiles_along(int size) { return std::max(ceil_div(size - 2, kTileStep), 1); }

// One axis of a patch: its pixel i is at start + i·direction.
struct Span {
  int start, direction;
  int owned;  // bit i: this tile computes that target

  __device__ Span(int size, int tile, bool mirrored)
      : start(tile * kTileStep + (mirrored ? kTileSide - 1 : 0)),
        direction(mirrored ? -1 : 1),
        owned(0) {
    for (int i = 0; i < kSide; ++i) owned |= (at(i) < size) << i;
    if (mirrored ? start < size - 1 : tile > 0) owned &= ~1;
  }

  __device__ int at(int i) const { return start + i * direction; }
};

// Each stream works through `rounds` channels, atom by atom. A product takes two such items of
// every stream, so A is packed as [warpgroup][product][slice] blocks of weights.
template <class T>
struct Packing {
  Pass<T> pass;
  int rounds, targets, units, items;

  Packing(const Pass<T>& pass, int rounds)
      : pass(pass),
        rounds(rounds),
        targets(ceil_div(pass.target_channels, 2 * kStreams * rounds) * 2 * kStreams),
        units(ceil_div(pass.source_channels, kSlice<T>) * kSliceUnits),
        items(ceil_div(rounds * pass.shape.num_atoms, 2) * 2) {}

  __host__ __device__ int slices() const { return units / kSliceUnits; }

  __device__ int channel(int stream, int round) const {
    return (stream / kStreams * rounds + round) * kStreams + stream % kStreams;
  }

  __device__ auto values(int stream, int first, int item) const {
    const int m = pass.shape.num_atoms;
    return pass.template mix<kUnit<T>>(channel(stream, item / m), first, item % m);
  }

  __device__ int place(int stream, int unit, int item) const {
    const int row = stream % kStreams / 8 * 16 + item % 2 * 8 + stream % 8;
    const int block = (stream / kStreams * (items / 2) + item / 2) * slices() + unit / kSliceUnits;
    return block * kWeightUnits + weight_place(row, unit % kSliceUnits);
  }
};

template <class T>
struct Patches {
  static constexpr int kThreads = 3 * kWarpgroup;
  struct Barriers {
    RingBarriers weights;
    uint64_t pixels, turn[2];
  };

  Packing<T> packing;
  const Unit<T>* packed;
  Partials partials;
  bool quadrants;  // or else four images
  int across, down, slots;

  struct Patch {
    int64_t image;
    Span y, x;
  };

  __device__ __forceinline__ Patch patch(int lane) const {
    const ConvShape& s = packing.pass.shape;
    const int row = blockIdx.x / across;
    return {quadrants ? row / down : 4 * int64_t(blockIdx.x) + lane,
            Span(s.in_h, row % down, quadrants && lane / 2),
            Span(s.in_w, blockIdx.x % across, quadrants && lane % 2)};
  }

  // Pixel l of lane t's patch is row 8·(l / 2) + 2t + l % 2: the column of the product that t gets.
  __device__ __forceinline__ void load_pixels(char* pixels) const {
    const Pass<T>& pass = packing.pass;
    const ConvShape& s = pass.shape;
    const int unit = threadIdx.x % kSliceUnits;
    const Patch from = patch(threadIdx.x / kSliceUnits % 8 / 2);
    for (int row = threadIdx.x / kSliceUnits; row < kRows; row += 2 * kWarpgroup / kSliceUnits) {
      const int l = row / 8 * 2 + row % 2, y = from.y.at(l / kSide), x = from.x.at(l % kSide);
      const bool inside = l < kSide * kSide && from.image < s.batch && y < s.in_h && x < s.in_w;
      const T* pixel =
          pass.source + ((from.image * s.in_h + y) * s.in_w + x) * pass.source_channels;
      for (int slice = 0; slice < packing.slices(); ++slice) {
        const int channel = slice * kSlice<T> + unit * kUnit<T>;
        const bool valid = inside && channel < pass.source_channels;
        ptx::copy_async(pixels + slice * kPixelBytes + row * kSliceBytes + (unit ^ row % 8) * 16,
                        valid ? pixel + channel : pass.source, valid);
      }
    }
    ptx::wait_for_copies();
    ptx::fence_async_proxy();
  }

  // Calls visit(l, its place in `tensor`, whether the tile computes it) for each pixel l of the
  // thread's patch.
  template <class Value, class Visit>
  __device__ __forceinline__ void for_each_pixel(Value* tensor, int channel, Visit visit) const {
    const Pass<T>& pass = packing.pass;
    const ConvShape& s = pass.shape;
    const Patch own = patch(threadIdx.x % 4);
    const int rows = own.image < s.batch && channel < pass.target_channels ? own.y.owned : 0;
    const int64_t pixel_bytes = pass.target_channels * int64_t(sizeof(T));
    Value* row =
        skip_bytes(tensor + channel,
                   ((own.image * s.in_h + own.y.start) * s.in_w + own.x.start) * pixel_bytes);
#pragma unroll
    for (int i = 0; i < kSide; ++i) {
      const int columns = rows >> i & 1 ? own.x.owned : 0;
      Value* pixel = row;
#pragma unroll
      for (int j = 0; j < kSide; ++j) {
        visit(i * kSide + j, pixel, columns >> j & 1);
        pixel = skip_bytes(pixel, own.x.direction * pixel_bytes);
      }
      row = skip_bytes(row, own.y.direction * s.in_w * pixel_bytes);
    }
  }

  // Calls add(l, shift, G) for each pixel l and its 9 neighbours, in the patch's own orientation.
  template <int kItem, class Add>
  __device__ __forceinline__ void for_each_product(const float (&product)[kRows / 2],
                                                   Add add) const {
    const auto g = [&](int i, int j) {
      return product[(i * kSide + j) / 2 * 4 + 2 * kItem + (i * kSide + j) % 2];
    };
    const auto spread = [&](int i, int j, float value) {
#pragma unroll
      for (int shift = 0; shift < 9; ++shift) {
        const int y = i + 1 - shift / 3, x = j + 1 - shift % 3;
        if (y >= 0 && y < kSide && x >= 0 && x < kSide) add(y * kSide + x, shift, value);
      }
    };
#pragma unroll
    for (int l = 0; l < kSide * kSide; ++l) spread(l / kSide, l % kSide, g(l / kSide, l % kSide));
    if (!quadrants) return;
    constexpr int kLast = kSide - 1;
#pragma unroll
    for (int i = 0; i < kSide; ++i) {
      spread(kSide, i, __shfl_xor_sync(kFullWarp, g(kLast, i), 2));
      spread(i, kSide, __shfl_xor_sync(kFullWarp, g(i, kLast), 1));
    }
    spread(kSide, kSide, __shfl_xor_sync(kFullWarp, g(kLast, kLast), 3));
  }

  // The channel that a thread is working on.
  struct Stream {
    int round, atom;
    float x[kSide * kSide], sums[kSide * kSide];
  };

  template <int kItem>
  __device__ __forceinline__ void apply_atom(const float (&product)[kRows / 2],
                                             Stream& stream) const {
    const Pass<T>& pass = packing.pass;
    const int channel = packing.channel(blockIdx.y * 2 * kStreams + threadIdx.x / 4, stream.round);
    const bool mirror_y = quadrants && threadIdx.x & 2, mirror_x = quadrants && threadIdx.x & 1;
    if (stream.atom == 0) {
      const float bias = pass.bias && channel < pass.target_channels ? pass.bias[channel] : 0;
#pragma unroll
      for (float& sum : stream.sums) sum = bias;
      if (pass.grad_atoms) {
        for_each_pixel(pass.x, channel, [&](int l, const T* pixel, bool owned) {
          stream.x[l] = to_float(owned ? *pixel : T{});
        });
      }
    }
    if (pass.target) {
      // Backward, the taps point the other way.
      const int down = mirror_y != pass.backward ? -3 : 3,
                right = mirror_x != pass.backward ? -1 : 1;
      float d[9];
#pragma unroll
      for (int i = 0; i < 9; ++i)
        d[i] = __ldg(pass.atoms + 9 * stream.atom + 4 + (i / 3 - 1) * down + (i % 3 - 1) * right);
      for_each_product<kItem>(product,
                              [&](int l, int shift, float g) { stream.sums[l] += d[shift] * g; });
    }
    if (pass.grad_atoms) {
      float grads[9] = {};
      for_each_product<kItem>(product,
                              [&](int l, int shift, float g) { grads[shift] += stream.x[l] * g; });
      const auto swap_if = [](bool swap, float& a, float& b) {
        const float first = swap ? b : a;
        b = swap ? a : b;
        a = first;
      };
#pragma unroll
      for (int i = 0; i < 3; ++i) swap_if(mirror_y, grads[i], grads[6 + i]);
#pragma unroll
      for (int i = 0; i < 9; i += 3) swap_if(mirror_x, grads[i], grads[i + 2]);
      const LaneSum sum = warp_sum_each(grads);
      if (sum.index >= 0) {
        // No other thread adds here. The atomic only saves waiting for the old value.
        float* slot =
            partials.row((int64_t(blockIdx.x) * gridDim.y + blockIdx.y) * 8 + threadIdx.x / kWarp) +
            9 * stream.atom + 8 - sum.index;
        if (stream.round == 0) {
          *slot = sum.value;
        } else {
          atomicAdd(slot, sum.value);
        }
      }
    }
    if (++stream.atom < pass.shape.num_atoms) return;
    if (pass.target) {
      for_each_pixel(pass.target, channel, [&](int l, T* pixel, bool owned) {
        if (owned) *pixel = from_float<T>(stream.sums[l]);
      });
    }
    stream.atom = 0;
    ++stream.round;
  }

  __device__ __forceinline__ void consume(Ring weights, char* pixels, int group) const {
    Barriers* barriers = shared_memory<Barriers>();
    load_pixels(pixels);
    warp_arrive(&barriers->pixels);
    ptx::barrier_wait(&barriers->pixels, 0);

    Stream stream = {};
#pragma unroll 1
    for (int step = 0; step < packing.items / 2; ++step) {
      // The turns also keep either group from waiting on a slot a whole phase too early.
      ptx::barrier_wait(barriers->turn + group, (step + group + 1) % 2);
      for (int other = 0; other < (step + group > 0 ? packing.slices() : 0); ++other)
        weights.advance();
      float product[kRows / 2];
      const auto multiply = [&](int slice, bool accumulate) {
        weights.wait();
        multiply_slice<T, kRows>(product, weights.buffer(), pixels + slice * kPixelBytes,
                                 8 * kSliceBytes, accumulate);
        ptx::wgmma_wait<1>();
        if (accumulate) weights.release_previous();
        weights.advance();
      };
      multiply(0, false);
#pragma unroll 1
      for (int slice = 1; slice < packing.slices(); ++slice) multiply(slice, true);
      warp_arrive(barriers->turn + 1 - group);
      ptx::wgmma_wait<0>();
      ptx::wgmma_collect(product);
      weights.release_previous();
      apply_atom<0>(product, stream);
      if (stream.round < packing.rounds) apply_atom<1>(product, stream);
    }
  }

  __device__ __forceinline__ void produce(Ring weights) const {
    ptx::wait_for_previous_kernel();
    for (int item = 0; item < packing.items; item += 2) {
      for (int group = 2 * blockIdx.y; group < 2 * blockIdx.y + 2; ++group) {
        const Unit<T>* first = packed + packing.place(group * kStreams, 0, item);
#pragma unroll 1
        for (int slice = 0; slice < packing.slices(); ++slice)
          weights.push(first + slice * kWeightUnits, kWeightBytes);
      }
    }
  }

  __device__ __forceinline__ void run() const {
    Barriers* barriers = shared_memory<Barriers>();
    char* pixels = shared_buffers<Barriers>();
    const Ring weights = {&barriers->weights, pixels + packing.slices() * kPixelBytes, kWeightBytes,
                          slots};
    if (threadIdx.x == 0) {
      ptx::barrier_init(&barriers->pixels, 8);
      for (uint64_t& turn : barriers->turn) ptx::barrier_init(&turn, 4);
      barriers->weights.init(slots, 4);
    }
    __syncthreads();
    const int group = warp_index() / 4;
    if (group < 2) {
      ptx::grow_registers<240>();
      consume(weights, pixels, group);
    } else {
      ptx::shrink_registers<24>();
      if (threadIdx.x % kWarpgroup == 0) produce(weights);
    }
  }
};

template <class T>
void run(const Arguments& args) {
  const Pass<T> pass(args);
  const ConvShape& s = pass.shape;
  const int pixel_bytes = ceil_div(pass.source_channels, kSlice<T>) * kPixelBytes;
  const int room = int(max_shared_bytes(args)) - kSharedOverhead - pixel_bytes;
  const int slots = std::min(room / kWeightBytes, kMaxSlots);
  require(is_plain_3x3<T>(s) && s.stride_h == 1 && slots >= 2,
          "the patch kernel cannot run this shape");

  const bool quadrants = s.in_h > kSide || s.in_w > kSide;
  const int across = tiles_along(s.in_w), down = tiles_along(s.in_h);
  const int64_t tiles = quadrants ? s.batch * across * down : ceil_div(s.batch, 4);
  // Blocks divide the channels only as far as is needed to fill the card.
  const int splits = std::max<int64_t>(multiprocessors(args) / tiles, 1);
  const Packing<T> packing(pass, ceil_div(pass.target_channels, 2 * kStreams * splits));
  const Grid grid(tiles, packing.targets / (2 * kStreams));
  Workspace workspace(args);
  auto* packed = workspace.take<Unit<T>>(packed_units(packing));
  const Partials partials(pass, grid.x * grid.y * 8, workspace);
  if (!workspace.ready()) return;

  pack<T>(args, packing, packed);
  launch_hopper(Patches<T>{packing, packed, partials, quadrants, across, down, slots}, grid,
                pixel_bytes + slots * kWeightBytes, args);
  partials.sum_into(pass.grad_atoms, args);
}

}  // namespace

DNC_KERNEL(conv_patch) {
  require_hopper(args);
  dispatch_float(args.tensor("x").dtype, [&]<class T>() { run<T>(args); });
}

}  // namespace dnc
