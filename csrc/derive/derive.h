// Applies a Derivation to a lane's values while they are in registers.
#pragma once

#include "codec/form.h"
#include "derive/args.h"

namespace slimtorch::SLIM_TARGET {

// A vector of groups: the lanes of one tile from `first_lane` on.
struct Position {
  int64_t tile;
  int first_lane;
  U count;

  // Buffers beside a tensor are (tiles, rows, 32), so a vector's row is one access.
  template <class Word>
  SLIM_LANE Word* row(Word* buffer, int rows) const {
    return buffer + tile * rows * kTileGroups + first_lane;
  }

  SLIM_LANE Presence load_gate(const uint32_t* gate) const {
    return {load(row(gate, 2)), load(row(gate, 2) + kTileGroups)};
  }
  SLIM_LANE void store_gate(uint32_t* gate, const Presence& open) const {
    store(row(gate, 2), open.low);
    store(row(gate, 2) + kTileGroups, open.high);
  }

  // Each lane's channel, and which of that channel's runs it holds.
  SLIM_LANE U channel(const Divisor& channels, U& run) const {
    const Division first = channels.divide(tile * kTileGroups + first_lane);
    const uint32_t wrap = channels.value;
    U index = lane_index() + uint32_t(first.remainder);
    run = splat(uint32_t(first.quotient));
    while (any(index >= wrap)) {
      run = index >= wrap ? run + 1u : run;
      index = index >= wrap ? index - wrap : index;
    }
    return index;
  }
};

// As `narrow`, for NaN too.
template <class T>
SLIM_LANE U narrow_any(F x) {
  if constexpr (T::kBits == 32) return as_uint(x);
  return x != x ? splat(kMagnitude<T>) : narrow(T{}, x);
}

class Deriver {
 public:
  SLIM_LANE Deriver(const Derivation& args, const Position& position) : args_(args) {
    if (args.activation == Activation::kGated) open_ = position.load_gate(args.gate);
    if (!args.rstd && !args.affine) return;
    const U channel = position.channel(args.channels, run_);
    if (args.mean) mean_ = gather(args.mean, channel);
    if (args.rstd) scale_ = gather(args.rstd, channel);
    if (args.affine && !args.rowwise) {
      scale_ *= gather(args.affine, channel);
      shift_ = gather(args.affine + args.length, channel);
    }
    one_run_ = is_uniform(run_);
  }

  // Takes values [first, first + kBlock) of each lane's group.
  SLIM_LANE void apply(int first, F (&y)[kBlock]) const {
    if (args_.rstd || args_.affine) {
      SLIM_UNROLL
      for (int k = 0; k < kBlock; ++k) y[k] = (y[k] - mean_) * scale_ + shift_;
    }
    if (args_.affine && args_.rowwise) {
      const uint32_t last = args_.length - 1;
      SLIM_UNROLL
      for (int k = 0; k < kBlock; ++k) {
        U place = run_ * uint32_t{kMaxGroup} + uint32_t(first + k);
        place = place < last ? place : splat(last);
        y[k] = y[k] * gather(args_.affine, place, one_run_) +
               gather(args_.affine + args_.length, place, one_run_);
      }
    }
    if (args_.activation == Activation::kGated) {
      const U open = open_.from(first);
      const float middle = (args_.low + args_.high) * 0.5f;
      SLIM_UNROLL
      for (int k = 0; k < kBlock; ++k) {
        const F shut = y[k] > middle ? splat(args_.high) : y[k] * args_.slope + args_.low;
        y[k] = has(open, k) ? y[k] : shut;
      }
    } else if (args_.activation == Activation::kSmooth) {
      SLIM_UNROLL
      for (int k = 0; k < kBlock; ++k)
        y[k] *= sigmoid(y[k] * (y[k] * y[k] * args_.cubic + args_.linear));
    }
  }

  template <class T, class Tile>
  SLIM_LANE void set(Tile& tile, int first, F (&y)[kBlock]) const {
    apply(first, y);
    U bits[kBlock];
    SLIM_UNROLL
    for (int k = 0; k < kBlock; ++k) bits[k] = narrow_any<T>(y[k]);
    tile.set(first, bits);
  }

 private:
  const Derivation& args_;
  F mean_ = splat(0.0f), scale_ = splat(1.0f), shift_ = splat(0.0f);
  U run_ = splat(0u);
  Presence open_ = Presence::none();
  bool one_run_ = true;
};

template <class T, class Tile>
SLIM_LANE void get_floats(const Tile& tile, int first, F (&x)[kBlock]) {
  U bits[kBlock];
  tile.get(first, bits);
  SLIM_UNROLL
  for (int k = 0; k < kBlock; ++k) x[k] = widen(T{}, bits[k]);
}

// Replaces the restored values in a tile.
template <class T, class Tile>
SLIM_LANE void derive_tile(const Derivation& args, const Position& position, int size, Tile& tile) {
  const Deriver deriver(args, position);
  for (int first = 0; first < size; first += kBlock) {
    F y[kBlock];
    get_floats<T>(tile, first, y);
    deriver.set<T>(tile, first, y);
  }
}

}  // namespace slimtorch::SLIM_TARGET
