#include "cuda/launch.h"

#include <algorithm>
#include <type_traits>

#include "binary/cuda_kernels.cuh"
#include "codec/cuda_kernels.cuh"
#include "fields/cuda_kernels.cuh"
#include "fixed/cuda_kernels.cuh"
#include "spread/cuda_kernels.cuh"

namespace slimtorch::cuda {
namespace {

unsigned blocks_for(int64_t items, int per_block) {
  const int64_t blocks = ceil_div(items, per_block);
  if (blocks > INT32_MAX)
    throw std::runtime_error("slimtorch: the tensor needs more blocks than a CUDA grid has");
  return blocks;
}

// Calls body(type, along) with the template arguments of the codec's kernels.
template <class Body>
void with_tile(Dtype dtype, const Geometry& geometry, Body body) {
  with_float(dtype, [&](auto t) {
    geometry.along() ? body(t, std::true_type{}) : body(t, std::false_type{});
  });
}

template <class... Args>
void launch_tiles(void (*kernel)(Args...), const Geometry& geometry, int warp_bytes, void* stream,
                  Args... args) {
  launch(kernel, blocks_for(geometry.tiles(), kTileWarps), kTileThreads, kTileWarps * warp_bytes,
         stream, args...);
}

// Launches kernel_for(type, along), whose warps each hold one tile of groups of `size`.
template <class Args, class KernelFor>
void launch_on_tiles(const Args& args, Dtype dtype, const Geometry& geometry, int size,
                     void* stream, KernelFor kernel_for) {
  with_tile(dtype, geometry, [&](auto t, auto along) {
    using Held = Tile<typename decltype(t)::Bits, decltype(along)::value>;
    launch_tiles(kernel_for(t, along), geometry, Held::bytes(size), stream, args);
  });
}

template <class Args>
void launch_runs(const Args& args, void* stream) {
  launch_on_tiles(args, args.dtype, args.geometry, kMaxGroup, stream, [](auto t, auto along) {
    return &runs_kernel<decltype(t), decltype(along)::value, Args>;
  });
}

template <class Args>
void launch_fields(void (*kernel)(Args), int64_t count, int per_thread, void* stream,
                   const Args& args) {
  launch(kernel, blocks_for(count, kFieldThreads * per_thread), kFieldThreads, 0, stream, args);
}

// A warp unpacks its cuts once, so it takes several tiles if that leaves enough warps.
template <class T, bool kAligned>
void launch_pointwise(const StageArgs& args, int64_t pixels, void* stream) {
  const int64_t words = words_of(args.out_channels);
  const int64_t tiles = ceil_div(pixels, 8 * kLaneRows<T, kAligned>);
  const PointwiseGrid grid{pixels, words,
                           int(std::clamp<int64_t>(tiles * words / kBusyWarps, 1, 8))};
  launch(pointwise_kernel<T, kAligned>,
         blocks_for(ceil_div(tiles, grid.tiles) * words, kPointwiseWarps), kPointwiseThreads, 0,
         stream, args, grid);
}

}  // namespace

void Launcher::encode(const EncodeArgs& args, int64_t* words) const {
  const Geometry& geometry = args.codec.geometry;
  clear(words, sizeof *words, stream);
  with_tile(args.codec.dtype, geometry, [&](auto t, auto along) {
    using T = decltype(t);
    constexpr bool kAlong = decltype(along)::value;
    launch_tiles(encode_kernel<T, kAlong>, geometry, encode_warp_bytes<T, kAlong>(geometry.size),
                 stream, args, reinterpret_cast<unsigned long long*>(words));
  });
}

void Launcher::decode(const DecodeArgs& args) const {
  const Geometry& geometry = args.codec.geometry;
  launch_on_tiles(args, args.codec.dtype, geometry, geometry.size, stream, [&](auto t, auto along) {
    using T = decltype(t);
    constexpr bool kAlong = decltype(along)::value;
    return args.gradient ? &decode_kernel<T, kAlong, true> : &decode_kernel<T, kAlong, false>;
  });
}

void Launcher::summarise(const StatsArgs& args) const {
  launch_on_tiles(
      args, args.dtype, args.geometry, args.geometry.size, stream,
      [](auto t, auto along) { return &stats_kernel<decltype(t), decltype(along)::value>; });
}

void Launcher::share_out(const StatsGradientArgs& args) const {
  launch_on_tiles(
      args, args.dtype, args.geometry, args.geometry.size, stream,
      [](auto t, auto along) { return &share_out_kernel<decltype(t), decltype(along)::value>; });
}

void Launcher::encode_fixed(const FixedEncodeArgs& args) const { launch_runs(args, stream); }
void Launcher::decode_fixed(const FixedDecodeArgs& args) const { launch_runs(args, stream); }
void Launcher::apply_gate(const GateArgs& args) const { launch_runs(args, stream); }

void Launcher::pack_mask(const PackMaskArgs& args) const {
  with_float_or_bool(args.dtype, [&](auto t) {
    using T = decltype(t);
    launch_fields(pack_mask_kernel<T>, args.count, kWidestPiece<typename T::Bits>, stream, args);
  });
}

void Launcher::unpack_mask(const UnpackMaskArgs& args) const {
  with_float_or_bool(args.dtype, [&](auto t) {
    using T = decltype(t);
    launch_fields(unpack_mask_kernel<T>, args.count, kWidestPiece<typename T::Bits>, stream, args);
  });
}

void Launcher::pack_indices(const IndexArgs& args) const {
  launch_fields(indices_kernel<true>, args.pooling.count, 8, stream, args);
}

void Launcher::unpack_indices(const IndexArgs& args) const {
  launch_fields(indices_kernel<false>, args.pooling.count, 8, stream, args);
}

void Launcher::spread(const SpreadArgs& args) const {
  with_float(args.dtype, [&](auto t) {
    launch(spread_kernel<decltype(t)>, blocks_for(args.channels, kLanes), kSpreadThreads,
           kSpreadBytes, stream, args);
  });
}

void Launcher::pointwise(const StageArgs& args, int64_t pixels) const {
  with_float_or_bool(args.dtype, [&](auto t) {
    using T = decltype(t);
    (is_aligned(args) ? launch_pointwise<T, true> : launch_pointwise<T, false>)(args, pixels,
                                                                                stream);
  });
}

}  // namespace slimtorch::cuda
