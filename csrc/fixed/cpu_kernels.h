// The fixed-rate codec on the CPU. Handles tiles [begin, end) on the calling thread.
#pragma once

#include "codec/cpu_tile.h"
#include "fixed/fixed.h"

namespace slimtorch::SLIM_TARGET {

template <class T, class Args>
void process_runs(const Args& shared, int64_t begin, int64_t end) {
  using Bits = typename T::Bits;
  const Args args = shared;
  const Geometry& geometry = args.geometry;
  const Bits* in = static_cast<const Bits*>(args.in);
  Bits* out = static_cast<Bits*>(args.out);
  Lookahead lookahead(geometry, in, streams(geometry, out) ? nullptr : out);
  Tile<Bits> tile{};
  tile.lookahead = &lookahead;
  for (int64_t index = begin; index < end; ++index) {
    lookahead.aim(index);
    for (int lane = 0; lane < kTileGroups; lane += kLanes) {
      Placement placement;
      placement.locate(geometry, index * kTileGroups + lane);
      if (in) placement.read(geometry, in, tile);
      if (out) placement.aim(geometry, tile, out);
      process<T>(args, Position{index, lane, placement.counts()}, tile);
      if (out)
        placement.write(geometry, tile, out);
      else
        lookahead.fetch<Lookahead::kLines / kParts / 2>();  // the tile fetches the other half
    }
  }
  __sync_synchronize();  // orders the streamed stores
}

}  // namespace slimtorch::SLIM_TARGET
