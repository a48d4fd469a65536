// `group_stats` and its gradient, over lanes as in form.h.
#pragma once

#include "codec/form.h"

namespace slimtorch::SLIM_TARGET {

// The min, max and mean of each lane's group, as bits. A NaN in a group makes all three NaN.
template <class T, class Tile>
SLIM_LANE void summarise(const Tile& tile, int size, U count, U (&out)[3]) {
  Stats stats = gather_stats<T, false>(tile, size, Lane{count, {}, {}});
  stats.close(count);
  const F mean = stats.sum / to_float(count);
  Mask has_nan = stats.sum != stats.sum;
  if (any(has_nan)) {  // or it holds both infinities
    has_nan = Mask{};
    for (int i = 0; i < size; ++i) {
      const F x = widen(T{}, tile.get(i));
      has_nan |= x != x;
    }
  }
  const U nan = splat(kMagnitude<T>);
  out[0] = has_nan ? nan : narrow(T{}, stats.low);
  out[1] = has_nan ? nan : narrow(T{}, stats.high);
  out[2] = mean != mean ? nan : narrow(T{}, mean);
}

// Replaces each value with its gradient. Values that tie for the min or the max share theirs.
template <class T, class Tile>
SLIM_LANE void share_out(Tile& tile, int size, U count, const U (&stats)[2],
                         const U (&gradients)[3]) {
  const F low = widen(T{}, stats[0]), high = widen(T{}, stats[1]);
  const F zero = splat(0.0f), one = splat(1.0f);
  F lows = zero, highs = zero;
  for (int first = 0; first < size; first += kBlock) {
    U bits[kBlock];
    tile.get(first, bits);
    SLIM_UNROLL
    for (int k = 0; k < kBlock; ++k) {
      const F x = widen(T{}, bits[k]), live = count > uint32_t(first + k) ? one : zero;
      lows += x == low ? live : zero, highs += x == high ? live : zero;
    }
  }
  const F of_low = widen(T{}, gradients[0]) / lows, of_high = widen(T{}, gradients[1]) / highs;
  const F of_mean = widen(T{}, gradients[2]) / to_float(count);
  for (int first = 0; first < size; first += kBlock) {
    U bits[kBlock];
    tile.get(first, bits);
    SLIM_UNROLL
    for (int k = 0; k < kBlock; ++k) {
      const F x = widen(T{}, bits[k]);
      // With a NaN nothing ties, and these products make the group's gradients NaN, as torch's are.
      bits[k] = narrow(
          T{}, of_mean + (x == low ? one : zero) * of_low + (x == high ? one : zero) * of_high);
    }
    tile.set(first, bits);
  }
}

}  // namespace slimtorch::SLIM_TARGET
