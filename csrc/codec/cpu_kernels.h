// The codec on the CPU. Each kernel handles tiles [begin, end) on the calling thread.
#pragma once

#include "codec/cpu_tile.h"
#include "codec/record.h"

namespace slimtorch::SLIM_TARGET {

// Appends records to a buffer that has two words to spare after the last.
class Writer {
 public:
  explicit Writer(uint32_t* data) : record_(data), end_(data) {}

  SLIM_LANE void open(uint32_t words) {
    record_ = end_;
    end_ += words;
    std::memset(record_, 0, (words + 2) * sizeof(uint32_t));
  }

  SLIM_LANE void put(U position, U value) {
    const U word = position >> 5, shift = position & 31u;
    uint32_t index[kLanes], low[kLanes], high[kLanes];
    store(index, word);
    store(low, value << shift);
    store(high, value >> 1 >> (31u - shift));
    asm("" : "+m"(index), "+m"(low), "+m"(high));  // scalar loads beat extraction from a vector
    uint32_t* record = record_;
    SLIM_UNROLL
    for (int l = 0; l < kLanes; ++l) {
      uint32_t* p = record + index[l];
      p[0] |= low[l];
      asm("" ::
              : "memory");  // one 8-byte access would stall on a neighbour's half-overlapping store
      p[1] |= high[l];
    }
  }

  const uint32_t* record() const { return record_; }
  const uint32_t* end() const { return end_; }

 private:
  uint32_t *record_, *end_;
};

SLIM_LANE void prefetch_lines(const void* p, int64_t bytes) {
  for (int64_t i = 0; i < bytes; i += 64) __builtin_prefetch(static_cast<const char*>(p) + i, 0, 2);
}

template <class T>
int64_t encode_tiles(const EncodeArgs& args, int64_t begin, int64_t end) {
  const Codec codec = args.codec;
  const auto* x = static_cast<const typename T::Bits*>(args.x);
  Writer writer(args.data);
  Tile tiles[kParts];
  Lane lanes[kParts];
  for (int64_t index = begin; index < end; ++index) {
    for (int p = 0; p < kParts; ++p) {
      Placement placement;
      placement.locate(codec.geometry, index * kTileGroups + p * kLanes);
      placement.read(codec.geometry, x, tiles[p]);
      lanes[p] = placement.describe(codec);
    }
    args.table[index] = encode_tile<T>(codec, index, tiles, lanes, writer);
    args.table[index].start = writer.record() - args.data;
  }
  return writer.end() - args.data;
}

template <class T>
void decode_tiles(const DecodeArgs& shared, int64_t begin, int64_t end) {
  const DecodeArgs args = shared;
  const Geometry& geometry = args.codec.geometry;
  auto* out = static_cast<typename T::Bits*>(args.out);
  Tile tiles[kParts] = {};
  Lane lanes[kParts];
  Placement placements[kParts];
  for (int64_t index = begin; index < end; ++index) {
    for (int p = 0; p < kParts; ++p) {
      placements[p].locate(geometry, index * kTileGroups + p * kLanes);
      lanes[p] = placements[p].describe(args.codec);
    }
    const TileEntry entry = args.table[index];
    decode_tile<T>(args, index, entry, tiles, lanes);
    for (int p = 0; p < kParts; ++p) placements[p].write(geometry, tiles[p], out);
  }
}

template <class T>
void summarise_tiles(const StatsArgs& args, int64_t begin, int64_t end) {
  using Bits = typename T::Bits;
  const Geometry geometry = args.geometry;
  Tile tile;
  for (int64_t index = begin * kTileGroups; index < lesser(end * kTileGroups, geometry.groups);
       index += kLanes) {
    Placement placement;
    placement.locate(geometry, index);
    placement.read(geometry, static_cast<const Bits*>(args.x), tile);
    U stats[3];
    summarise<T>(tile, geometry.size, placement.counts(), stats);
    for (int s = 0; s < 3; ++s) {
      store_some(static_cast<Bits*>(args.out) + s * geometry.groups + index, stats[s], 0,
                 lesser<int64_t>(kLanes, geometry.groups - index));
    }
  }
}

}  // namespace slimtorch::SLIM_TARGET
