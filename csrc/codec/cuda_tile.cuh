// Moves a warp's 32 groups between a tensor and shared memory, where each thread owns one group.
//
// Global accesses follow the tensor's contiguous direction in pieces of up to 16 bytes. Shared
// memory keeps that direction, so pieces are copied as they are, asynchronously.
#pragma once

#include <cuda_pipeline_primitives.h>

#include "simd/warp.cuh"

#include "codec/form.h"

namespace slimtorch::cuda {

// kAlong: a group's values are adjacent, and a piece of padding after each group keeps 16-byte
// reads free of bank conflicts. Otherwise the 32 groups' values i are adjacent.
template <class Bits, bool kAlong>
class Tile {
 public:
  static SLIM_INLINE int bytes(int size) { return kTileGroups * pitch(size) * sizeof(Bits); }

  SLIM_LANE Tile(void* shared, const Geometry& geometry, int64_t index)
      : geometry_(geometry),
        group_(geometry.locate(index * kTileGroups + lane_index())),
        cells_(static_cast<Bits*>(shared)),
        own_(cell(lane_index(), 0)) {}

  SLIM_LANE U count() const { return group_.count; }

  SLIM_LANE Lane describe(const Codec& codec) const {
    const float* threshold = codec.thresholds + codec.channel(group_);
    return {count(), __ldg(threshold), __ldg(threshold + codec.channels.value)};
  }

  SLIM_LANE U get(int i) const { return own_[i * kStep]; }
  SLIM_LANE void set(int i, U bits) { own_[i * kStep] = bits; }

  SLIM_LANE void get(int first, U (&bits)[kBlock]) const {
    SLIM_UNROLL
    for (int start = 0; start < kBlock; start += kOwnPiece) {
      const OwnPiece piece = *reinterpret_cast<const OwnPiece*>(own_ + (first + start) * kStep);
      SLIM_UNROLL
      for (int k = 0; k < kOwnPiece; ++k) bits[start + k] = piece.values[k];
    }
  }

  SLIM_LANE void set(int first, const U (&bits)[kBlock]) {
    SLIM_UNROLL
    for (int start = 0; start < kBlock; start += kOwnPiece) {
      OwnPiece piece;
      SLIM_UNROLL
      for (int k = 0; k < kOwnPiece; ++k) piece.values[k] = bits[start + k];
      *reinterpret_cast<OwnPiece*>(own_ + (first + start) * kStep) = piece;
    }
  }

  // Fills the tile, with zeros past each group's end.
  SLIM_LANE void read(const Bits* x) {
    move<true>(const_cast<Bits*>(x));
    __pipeline_commit();
    for (int i = group_.count; i < padded(geometry_.size); ++i) set(i, 0);
    __pipeline_wait_prior(0);
    __syncwarp();
  }

  SLIM_LANE void write(Bits* out) {
    __syncwarp();
    move<false>(out);
  }

 private:
  static constexpr int kWidest = kWidestPiece<Bits>;
  static constexpr int kStep = kAlong ? 1 : kTileGroups, kOwnPiece = kAlong ? kWidest : 1;
  using OwnPiece = Piece<Bits, kOwnPiece>;

  static SLIM_INLINE int pitch(int size) { return kAlong ? padded(size) | kWidest : padded(size); }

  SLIM_LANE Bits* cell(int group, int i) const {
    return cells_ + (kAlong ? group * pitch(geometry_.size) + i : i * kTileGroups + group);
  }

  template <bool kIn>
  SLIM_LANE void move(Bits* tensor) {
    if (geometry_.divides_into(kWidest) && is_aligned(tensor, 16))
      move<kIn, kWidest>(tensor);
    else if (geometry_.divides_into(kWidest / 2) && is_aligned(tensor, 8))
      move<kIn, kWidest / 2>(tensor);
    else
      move<kIn, 1>(tensor);
  }

  template <bool kIn, int kCount>
  SLIM_LANE void move(Bits* tensor) {
    const int lane = lane_index();
    if (kAlong) {  // eight threads to a group
      for (int owner = lane / 8; owner < kTileGroups; owner += 4)
        move_group<kIn, kCount>(tensor, group_of(owner), owner, lane % 8 * kCount, 8 * kCount);
    } else {  // a thread takes every kCount-th value of kCount adjacent groups
      const int owner = lane * kCount % kTileGroups;
      move_group<kIn, kCount>(tensor, group_of(owner), owner, lane * kCount / kTileGroups, kCount);
    }
  }

  template <bool kIn, int kCount>
  SLIM_LANE void move_group(Bits* tensor, const Group& group, int owner, int first, int step) {
    Bits* shared = cell(owner, first);
    if (group.in_one_row()) {
      const int64_t cell = kAlong ? 1 : geometry_.cell;
      Bits* global = tensor + group.origin + (group.phase + first) * cell;
      for (int i = first; i < group.count; i += step, shared += step * kStep, global += step * cell)
        move_piece<kIn, kCount>(global, shared);
    } else {
#pragma unroll 1
      for (int i = first; i < group.count; i += step, shared += step * kStep)
        move_piece<kIn, kCount>(tensor + geometry_.at(group, i), shared);
    }
  }

  template <bool kIn, int kCount>
  static SLIM_LANE void move_piece(Bits* global, Bits* shared) {
    using Moved = Piece<Bits, kCount>;
    if constexpr (!kIn)
      *reinterpret_cast<Moved*>(global) = *reinterpret_cast<const Moved*>(shared);
    else if constexpr (sizeof(Moved) >= 4)
      __pipeline_memcpy_async(shared, global, sizeof(Moved));
    else
      *shared = __ldg(global);
  }

  SLIM_LANE Group group_of(int owner) const {
    const int place = __shfl_sync(kAllLanes, group_.count << 8 | group_.phase, owner);
    return {__shfl_sync(kAllLanes, group_.origin, owner),
            place >> 8,
            place & 255,
            {__shfl_sync(kAllLanes, group_.row.word, owner)},
            {__shfl_sync(kAllLanes, group_.plane.word, owner)}};
  }

  const Geometry& geometry_;
  Group group_;
  Bits *cells_, *own_;
};

}  // namespace slimtorch::cuda
