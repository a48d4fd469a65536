// The codec on the CPU. Each kernel handles tiles [begin, end) on the calling thread.
#pragma once

#include "codec/cpu_tile.h"
#include "codec/record.h"
#include "derive/derive.h"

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

}  // namespace slimtorch::SLIM_TARGET
