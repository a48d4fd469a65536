// `group_stats` and its gradient on the CPU. Each kernel handles tiles [begin, end).
#pragma once

#include "codec/cpu_tile.h"
#include "codec/stats.h"
#include "simd/partial.h"

namespace slimtorch::SLIM_TARGET {

// One small window of adjacent channels, which is read and written where it lies.
template <class Bits, class Lanes>
struct Window {
  static constexpr int kMostValues = 2 * kBlock;

  const Bits* source;
  Bits* target;
  const int64_t* offsets;
  int count;
  Lanes lanes;

  SLIM_LANE U get(int i) const {
    if (i >= count) return U{};
    fetch_ahead(source + offsets[i]);
    return load(source + offsets[i], lanes);
  }
  SLIM_LANE void get(int first, U (&bits)[kBlock]) const {
    SLIM_UNROLL
    for (int k = 0; k < kBlock; ++k) bits[k] = get(first + k);
  }
  SLIM_LANE void set(int first, const U (&bits)[kBlock]) {
    SLIM_UNROLL
    for (int k = 0; k < kBlock; ++k)
      if (first + k < count) store(target + offsets[first + k], bits[k], lanes);
  }
};

// Calls body(index, lanes, size, counts, tile) for each vector of groups. The tile holds their
// values in `x`, and what is set in it goes to `out`, unless that is null.
template <class Bits, class Body>
SLIM_LANE void each_tile(const Geometry& geometry, const Bits* x, Bits* out, int64_t begin,
                         int64_t end, Body body) {
  const int64_t stop = lesser(end * kTileGroups, geometry.groups);
  if (geometry.cell >= kLanes && geometry.size <= Window<Bits, int>::kMostValues) {
    for (int64_t index = begin * kTileGroups, channels; index < stop; index += channels) {
      channels = lesser(geometry.neighbours(index), stop - index);
      const Group group = geometry.locate(index);
      int64_t offsets[Window<Bits, int>::kMostValues];
      for (int i = 0; i < group.count; ++i) offsets[i] = geometry.at(group, i);
      each_vector(0, channels, [&](int64_t c, auto lanes) SLIM_INLINED {
        Window<Bits, decltype(lanes)> window{x + c, out ? out + c : out, offsets, group.count,
                                             lanes};
        body(index + c, lanes, group.count, splat(uint32_t(group.count)), window);
      });
    }
    return;
  }
  Lookahead lookahead(geometry, x);
  Tile<Bits> tile;
  tile.lookahead = &lookahead;
  for (int64_t index = begin * kTileGroups; index < stop; index += kLanes) {
    if (index % kTileGroups == 0) lookahead.aim(index / kTileGroups);
    Placement placement;
    placement.locate(geometry, index);
    placement.read(geometry, x, tile);
    if (out) placement.aim(geometry, tile, out);
    body(index, int(lesser<int64_t>(kLanes, stop - index)), geometry.size, placement.counts(),
         tile);
    if (out) placement.write(geometry, tile, out);
  }
  __sync_synchronize();  // orders the streamed stores
}

template <class T>
void summarise_tiles(const StatsArgs& shared, int64_t begin, int64_t end) {
  using Bits = typename T::Bits;
  const StatsArgs args = shared;
  const auto body = [&](int64_t index, auto lanes, int size, U counts, auto& tile) SLIM_INLINED {
    U stats[3];
    summarise<T>(tile, size, counts, stats);
    SLIM_UNROLL
    for (int s = 0; s < 3; ++s)
      store(static_cast<Bits*>(args.out) + s * args.geometry.groups + index, stats[s], lanes);
  };
  each_tile<Bits>(args.geometry, static_cast<const Bits*>(args.x), nullptr, begin, end, body);
}

template <class T>
void share_out_tiles(const StatsGradientArgs& shared, int64_t begin, int64_t end) {
  using Bits = typename T::Bits;
  const StatsGradientArgs args = shared;
  const auto body = [&](int64_t index, auto lanes, int size, U counts, auto& tile) SLIM_INLINED {
    const auto row = [&](const void* rows, int s) SLIM_INLINED {
      return load(static_cast<const Bits*>(rows) + s * args.geometry.groups + index, lanes);
    };
    share_out<T>(tile, size, counts, {row(args.stats, 0), row(args.stats, 1)},
                 {row(args.gradient, 0), row(args.gradient, 1), row(args.gradient, 2)});
  };
  each_tile(args.geometry, static_cast<const Bits*>(args.x), static_cast<Bits*>(args.out), begin,
            end, body);
}

}  // namespace slimtorch::SLIM_TARGET
