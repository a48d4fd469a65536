// The codec on the GPU. A warp takes one tile and a thread one group, so statistics, the choice of
// form and the codes need no traffic between threads: only prefix sums of their lengths do. The
// input is read once, into shared memory. Warps share nothing and never wait for each other.
#pragma once

#include "codec/cuda_tile.cuh"
#include "codec/record.h"
#include "codec/stats.h"
#include "derive/derive.h"

namespace slimtorch::cuda {

constexpr int kTileWarps = 2;  // in a block
constexpr int kTileThreads = kTileWarps * kLanes;

SLIM_LANE int64_t tile_index() { return int64_t{blockIdx.x} * kTileWarps + threadIdx.x / kLanes; }
SLIM_LANE char* warp_memory(int bytes) { return shared_memory() + threadIdx.x / kLanes * bytes; }

// Builds a record in shared memory, while an atomic add that claims its place is in flight.
class Writer {
 public:
  static SLIM_INLINE int bytes(int group_size, int value_bits) {
    return (slot(max_record_words(group_size, value_bits)) * 4 + 15) & ~15u;
  }

  SLIM_LANE Writer(void* shared, unsigned long long* used)
      : record_(static_cast<uint32_t*>(shared)), used_(used) {}

  SLIM_LANE void open(uint32_t words) {
    words_ = words;
    if (lane_index() == 0) start_ = atomicAdd(used_, static_cast<unsigned long long>(words));
    for (uint32_t i = lane_index(); i < words; i += kLanes) record_[slot(i)] = 0;
    __syncwarp();
  }

  SLIM_LANE void merge(U word, U bits) {
    if (bits != 0) atomicOr(record_ + slot(word), bits);
  }

  // Copies the record out and returns where it starts.
  SLIM_LANE int64_t close(uint32_t* data) {
    __syncwarp();
    const int64_t start = __shfl_sync(kAllLanes, start_, 0);
    for (uint32_t i = lane_index(); i < words_; i += kLanes) data[start + i] = record_[slot(i)];
    return start;
  }

 private:
  // Skipping a word after every 32 spreads bodies of 32 or 64 words over the banks.
  static SLIM_INLINE uint32_t slot(uint32_t word) { return word + (word >> 5); }

  uint32_t* record_;
  unsigned long long* used_;
  uint32_t words_ = 0;
  int64_t start_ = 0;
};

template <class T, bool kAlong>
SLIM_INLINE int encode_warp_bytes(int size) {
  return Tile<typename T::Bits, kAlong>::bytes(size) + Writer::bytes(size, T::kBits);
}

template <class T, bool kAlong>
__global__ void __launch_bounds__(kTileThreads)
    encode_kernel(const __grid_constant__ EncodeArgs args, unsigned long long* used) {
  using Bits = typename T::Bits;
  const Geometry& geometry = args.codec.geometry;
  const int64_t index = tile_index();
  if (index >= geometry.tiles()) return;
  char* shared = warp_memory(encode_warp_bytes<T, kAlong>(geometry.size));
  Tile<Bits, kAlong> tile(shared, geometry, index);
  const Lane lane = tile.describe(args.codec);
  tile.read(static_cast<const Bits*>(args.x));
  Writer writer(shared + tile.bytes(geometry.size), used);
  TileEntry entry = encode_tile<T>(args.codec, index, &tile, &lane, writer);
  entry.start = writer.close(args.data);
  if (lane_index() == 0) args.table[index] = entry;
}

template <class T, bool kAlong, bool kGate>
__global__ void __launch_bounds__(kTileThreads)
    decode_kernel(const __grid_constant__ DecodeArgs args) {
  using Bits = typename T::Bits;
  const Geometry& geometry = args.codec.geometry;
  const int64_t index = tile_index();
  if (index >= geometry.tiles()) return;
  const TileEntry entry = args.table[index];
  Tile<Bits, kAlong> tile(warp_memory(Tile<Bits, kAlong>::bytes(geometry.size)), geometry, index);
  const Lane lane = tile.describe(args.codec);
  // The record is read straight from global memory: this brings its first kilobyte into L1.
  prefetch(Reader(args, entry).address(lane_index() * 8));
  if (kGate) tile.read(static_cast<const Bits*>(args.gradient));
  decode_tile<T, kGate>(args, index, entry, &tile, &lane);
  if (!kGate && !args.derivation.is_empty())
    derive_tile<T>(args.derivation, {index, 0, lane.count}, geometry.size, tile);
  tile.write(static_cast<Bits*>(args.out));
}

template <class T, bool kAlong>
__global__ void __launch_bounds__(kTileThreads)
    stats_kernel(const __grid_constant__ StatsArgs args) {
  using Bits = typename T::Bits;
  const Geometry& geometry = args.geometry;
  const int64_t index = tile_index();
  if (index >= geometry.tiles()) return;
  Tile<Bits, kAlong> tile(warp_memory(Tile<Bits, kAlong>::bytes(geometry.size)), geometry, index);
  tile.read(static_cast<const Bits*>(args.x));
  U stats[3];
  summarise<T>(tile, geometry.size, tile.count(), stats);
  if (tile.count() == 0) return;
  Bits* out = static_cast<Bits*>(args.out) + index * kTileGroups + lane_index();
  SLIM_UNROLL
  for (int s = 0; s < 3; ++s) out[s * geometry.groups] = stats[s];
}

template <class T, bool kAlong>
__global__ void __launch_bounds__(kTileThreads)
    share_out_kernel(const __grid_constant__ StatsGradientArgs args) {
  using Bits = typename T::Bits;
  const Geometry& geometry = args.geometry;
  const int64_t index = tile_index();
  if (index >= geometry.tiles()) return;
  Tile<Bits, kAlong> tile(warp_memory(Tile<Bits, kAlong>::bytes(geometry.size)), geometry, index);
  const int64_t group = lesser(index * kTileGroups + lane_index(), geometry.groups - 1);
  const auto row = [&](const void* rows, int s) -> U {
    return __ldg(static_cast<const Bits*>(rows) + s * geometry.groups + group);
  };
  const U stats[] = {row(args.stats, 0), row(args.stats, 1)};
  const U gradients[] = {row(args.gradient, 0), row(args.gradient, 1), row(args.gradient, 2)};
  tile.read(static_cast<const Bits*>(args.x));
  share_out<T>(tile, geometry.size, tile.count(), stats, gradients);
  tile.write(static_cast<Bits*>(args.out));
}

}  // namespace slimtorch::cuda
