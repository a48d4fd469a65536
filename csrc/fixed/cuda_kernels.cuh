// The fixed-rate codec on the GPU. A warp moves one tile through shared memory, and a thread holds
// its group's 64 values in registers. The words of 32 groups are adjacent, so accesses coalesce.
#pragma once

#include <type_traits>

#include "codec/cuda_kernels.cuh"
#include "fixed/fixed.h"

namespace slimtorch::cuda {

// The least blocks on a multiprocessor. Left to itself, ptxas spills to fit more of a gate's.
template <class Args>
constexpr int kRunsBlocks = std::is_same_v<Args, GateArgs> ? 16 : 0;

template <class T, bool kAlong, class Args>
__global__ void __launch_bounds__(kTileThreads, kRunsBlocks<Args>)
    runs_kernel(const __grid_constant__ Args args) {
  using Bits = typename T::Bits;
  const int64_t index = tile_index();
  if (index >= args.geometry.tiles()) return;
  Tile<Bits, kAlong> tile(warp_memory(Tile<Bits, kAlong>::bytes(kMaxGroup)), args.geometry, index);
  if constexpr (std::is_same_v<Args, FixedDecodeArgs>) {
    // The units are read one after another, so all are asked for first: two 32-byte sectors each.
    const int units = head_units(args.codec.rate) + args.codec.rate;
    for (int sector = lane_index(); sector < 2 * units; sector += kLanes)
      prefetch(args.data + index * units * kTileGroups + sector * 16);
  } else if (args.in) {
    tile.read(static_cast<const Bits*>(args.in));
  }
  process<T>(args, Position{index, 0, tile.count()}, tile);
  if constexpr (!std::is_same_v<Args, FixedEncodeArgs>) tile.write(static_cast<Bits*>(args.out));
}

}  // namespace slimtorch::cuda
