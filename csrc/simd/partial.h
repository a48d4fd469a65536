// Ranges of values on the CPU, whose last vector may be partial.
#pragma once

#include "simd/lanes.h"

namespace slimtorch::SLIM_TARGET {

struct Whole {
  constexpr operator int() const { return kLanes; }
};

// Calls body(first, lanes) for each vector in [begin, end). For all but a partial one, `lanes` is
// known at compile time.
template <class Body>
SLIM_LANE void each_vector(int64_t begin, int64_t end, Body body) {
  for (; begin + kLanes <= end; begin += kLanes) body(begin, Whole{});
  if (begin < end) body(begin, int(end - begin));
}

template <class Bits>
SLIM_LANE U load(const Bits* p, Whole) {
  return load(p);
}
template <class Bits>
SLIM_LANE U load(const Bits* p, int lanes) {
  U x{};
  load_some(x, p, 0, lanes);
  return x;
}
template <class Bits>
SLIM_LANE void store(Bits* p, U x, Whole) {
  store(p, x);
}
template <class Bits>
SLIM_LANE void store(Bits* p, U x, int lanes) {
  store_some(p, x, 0, lanes);
}

// For a stream whose loop does too much work to keep enough of its loads in flight.
SLIM_LANE void fetch_ahead(const void* p) {
  __builtin_prefetch(reinterpret_cast<const void*>(reinterpret_cast<uintptr_t>(p) + 4096));
}

}  // namespace slimtorch::SLIM_TARGET
