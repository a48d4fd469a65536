// The codec on the CPU. Each kernel handles tiles [begin, end) on the calling thread.
#pragma once

#include "codec/cpu_tile.h"
#include "codec/record.h"
#include "codec/stats.h"
#include "derive/derive.h"
#include "simd/partial.h"

namespace slimtorch::SLIM_TARGET {

// Appends records to a buffer that has a word to spare after the last.
class Writer {
 public:
  explicit Writer(uint32_t* data) : record_(data), end_(data) {}

  SLIM_LANE void open(uint32_t words) {
    record_ = end_;
    end_ += words;
    std::memset(record_, 0, (words + 1) * sizeof(uint32_t));
  }

  SLIM_LANE void merge(U word, U bits) {
    store(indices_ + pending_, word);
    store(values_ + pending_, bits);
    pending_ += kLanes;
  }

  // Scalar stores to unknown places would hold up the vector loads around them, so they come last.
  SLIM_LANE void close() {
    uint32_t* __restrict record = record_;
    for (int64_t first = 0, count = pending_; first < count; first += kLanes) {
      SLIM_UNROLL
      for (int l = 0; l < kLanes; ++l) record[indices_[first + l]] |= values_[first + l];
    }
    pending_ = 0;
  }

  const uint32_t* record() const { return record_; }
  const uint32_t* end() const { return end_; }

 private:
  static constexpr int kMostFields = kTileGroups * (kMaxGroup + 16);

  uint32_t *record_, *end_;
  int64_t pending_ = 0;
  alignas(64) uint32_t indices_[kMostFields], values_[kMostFields];
};

template <class T>
int64_t encode_tiles(const EncodeArgs& args, int64_t begin, int64_t end) {
  const Codec codec = args.codec;
  const auto* x = static_cast<const typename T::Bits*>(args.x);
  Writer writer(args.data);
  Lookahead lookahead(codec.geometry, x);
  Tile<typename T::Bits> tiles[kParts];
  Lane lanes[kParts];
  for (auto& tile : tiles) tile.lookahead = &lookahead;
  for (int64_t index = begin; index < end; ++index) {
    lookahead.aim(index);
    for (int p = 0; p < kParts; ++p) {
      Placement placement;
      placement.locate(codec.geometry, index * kTileGroups + p * kLanes);
      placement.read(codec.geometry, x, tiles[p]);
      lanes[p] = placement.describe(codec);
    }
    args.table[index] = encode_tile<T>(codec, index, tiles, lanes, writer);
    writer.close();
    args.table[index].start = writer.record() - args.data;
  }
  return writer.end() - args.data;
}

template <class T, bool kGate>
void decode_tiles(const DecodeArgs& shared, int64_t begin, int64_t end) {
  const DecodeArgs args = shared;
  const Geometry& geometry = args.codec.geometry;
  auto* out = static_cast<typename T::Bits*>(args.out);
  Tile<typename T::Bits> tiles[kParts] = {};
  Lane lanes[kParts];
  Placement placements[kParts];
  const auto* gradient = static_cast<const typename T::Bits*>(args.gradient);
  Lookahead lookahead(geometry, gradient,
                      streams(geometry, out) ? nullptr : static_cast<decltype(gradient)>(out));
  for (auto& tile : tiles) tile.lookahead = &lookahead;
  const bool derives = !kGate && !args.derivation.is_empty();
  for (int64_t index = begin; index < end; ++index) {
    lookahead.aim(index);
    for (int p = 0; p < kParts; ++p) {
      placements[p].locate(geometry, index * kTileGroups + p * kLanes);
      lanes[p] = placements[p].describe(args.codec);
      placements[p].aim(geometry, tiles[p], out);
      if (derives) tiles[p].target = nullptr;
      if (kGate) placements[p].read(geometry, gradient, tiles[p]);
    }
    const TileEntry entry = args.table[index];
    decode_tile<T, kGate>(args, index, entry, tiles, lanes);
    for (int p = 0; p < kParts; ++p) {
      if (derives) {
        placements[p].aim(geometry, tiles[p], out);
        derive_tile<T>(args.derivation, {index, p * kLanes, lanes[p].count}, geometry.size,
                       tiles[p]);
      }
      placements[p].write(geometry, tiles[p], out);
    }
  }
  __sync_synchronize();  // orders the streamed stores
}

// Calls body(index, lanes, placement, tile) for each vector of groups, which it has read from `x`.
template <class Bits, class Body>
SLIM_LANE void each_read(const Geometry& geometry, const Bits* x, int64_t begin, int64_t end,
                         Body body) {
  Lookahead lookahead(geometry, x);
  Tile<Bits> tile;
  tile.lookahead = &lookahead;
  for (int64_t index = begin * kTileGroups; index < lesser(end * kTileGroups, geometry.groups);
       index += kLanes) {
    if (index % kTileGroups == 0) lookahead.aim(index / kTileGroups);
    Placement placement;
    placement.locate(geometry, index);
    placement.read(geometry, x, tile);
    body(index, int(lesser<int64_t>(kLanes, geometry.groups - index)), placement, tile);
  }
}

template <class T>
void summarise_tiles(const StatsArgs& args, int64_t begin, int64_t end) {
  using Bits = typename T::Bits;
  const Geometry geometry = args.geometry;
  each_read(geometry, static_cast<const Bits*>(args.x), begin, end,
            [&](int64_t index, int lanes, const Placement& placement, auto& tile) SLIM_INLINED {
              U stats[3];
              summarise<T>(tile, geometry.size, placement.counts(), stats);
              for (int s = 0; s < 3; ++s)
                store(static_cast<Bits*>(args.out) + s * geometry.groups + index, stats[s], lanes);
            });
}

template <class T>
void share_out_tiles(const StatsGradientArgs& args, int64_t begin, int64_t end) {
  using Bits = typename T::Bits;
  const Geometry geometry = args.geometry;
  Bits* const out = static_cast<Bits*>(args.out);
  each_read(geometry, static_cast<const Bits*>(args.x), begin, end,
            [&](int64_t index, int lanes, const Placement& placement, auto& tile) SLIM_INLINED {
              const auto row = [&](const void* rows, int s) SLIM_INLINED {
                return load(static_cast<const Bits*>(rows) + s * geometry.groups + index, lanes);
              };
              placement.aim(geometry, tile, out);
              share_out<T>(tile, geometry.size, placement.counts(),
                           {row(args.stats, 0), row(args.stats, 1)},
                           {row(args.gradient, 0), row(args.gradient, 1), row(args.gradient, 2)});
              placement.write(geometry, tile, out);
            });
  __sync_synchronize();  // orders the streamed stores
}

}  // namespace slimtorch::SLIM_TARGET
