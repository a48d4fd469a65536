// Masks on the CPU. Each kernel handles the 32-value words [begin, end) on the calling thread.
#pragma once

#include "fields/args.h"

namespace slimtorch::SLIM_TARGET {

template <class Bits>
SLIM_LANE U load_up_to(const Bits* p, int count) {
  if (count >= kLanes) return load(p);
  U bits = splat(0u);
  if (count > 0) load_some(bits, p, 0, count);
  return bits;
}

template <class T>
void pack_mask_words(const PackMaskArgs& shared, int64_t begin, int64_t end) {
  const PackMaskArgs args = shared;
  const auto* x = static_cast<const typename T::Bits*>(args.x);
  for (int64_t first = begin * 32; first < end * 32; first += 32) {
    const int count = lesser<int64_t>(32, args.count - first);
    uint32_t blocked = 0;
    SLIM_UNROLL
    for (int i = 0; i < 32; i += kLanes) {
      const F value = widen(T{}, load_up_to(x + first + i, count - i));
      blocked |= ballot((value <= args.low) | (value >= args.high)) << i;
    }
    const uint32_t word = ~blocked & ~0u >> (32 - count);
    if (count == 32)
      std::memcpy(args.mask + first / 8, &word, 4);
    else
      std::memcpy(args.mask + first / 8, &word, ceil_div(count, 8));
  }
}

template <class T>
void unpack_mask_words(const UnpackMaskArgs& shared, int64_t begin, int64_t end) {
  using Bits = typename T::Bits;
  const UnpackMaskArgs args = shared;
  const Bits* levels = static_cast<const Bits*>(args.levels);
  const U off = splat(uint32_t{levels[0]}), on = splat(uint32_t{levels[1]});
  const U lane_bit = splat(1u) << lane_index();
  const Bits* gradient = static_cast<const Bits*>(args.gradient);
  Bits* out = static_cast<Bits*>(args.out);
  for (int64_t first = begin * 32; first < end * 32; first += 32) {
    const int count = lesser<int64_t>(32, args.count - first);
    uint32_t word = 0;
    if (count == 32)
      std::memcpy(&word, args.mask + first / 8, 4);
    else
      std::memcpy(&word, args.mask + first / 8, ceil_div(count, 8));
    SLIM_UNROLL
    for (int i = 0; i < 32; i += kLanes) {
      const U passed = gradient ? load_up_to(gradient + first + i, count - i) : on;
      const U bits = (lane_bit & word >> i) != 0u ? passed : off;
      if (count == 32)
        store(out + first + i, bits);
      else if (i < count)
        store_some(out + first + i, bits, 0, lesser(kLanes, count - i));
    }
  }
}

}  // namespace slimtorch::SLIM_TARGET
