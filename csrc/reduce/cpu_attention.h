// The norm of each filter's attention map: the sum or the maximum over its channels of |w|^power.
// A lane holds a channel where those are innermost, and otherwise a position.
#pragma once

#include "reduce/args.h"
#include "simd/partial.h"

namespace slimtorch::SLIM_TARGET {

// The maximum compares bits, which keeps a NaN.
template <int kPower>
SLIM_LANE F join_sizes(F a, F b) {
  if constexpr (kPower == 0) return as_uint(a) > as_uint(b) ? a : b;
  return a + b;
}

// Joins the sizes of row(i), for i in [0, count).
template <class T, int kPower, class Row>
SLIM_LANE F join_rows(int64_t count, Row row) {
  const auto join = [&](F& total, int64_t i) SLIM_INLINED {
    const F w = widen(T{}, row(i));
    total = join_sizes<kPower>(total, kPower == 2 ? w * w : absolute(w));
  };
  F a{}, b{}, c{}, d{};
  int64_t i = 0;
  for (; i + 4 <= count; i += 4) join(a, i), join(b, i + 1), join(c, i + 2), join(d, i + 3);
  for (; i < count; ++i) join(a, i);
  return join_sizes<kPower>(join_sizes<kPower>(a, b), join_sizes<kPower>(c, d));
}

template <int kPower>
SLIM_LANE float join_lanes(F x) {
  SLIM_UNROLL
  for (uint32_t distance = kLanes / 2; distance > 0; distance /= 2)
    x = join_sizes<kPower>(x, __builtin_shuffle(x, lane_index() ^ distance));
  return x[0];
}

// Takes filters [begin, end). A vector may run past its row, but not past the last of them.
template <class T, int kPower>
void attention_norms(const AttentionArgs& args, int64_t begin, int64_t end) {
  const AttentionArgs a = args;
  const int64_t size = a.channels * a.positions;
  const auto* filter = static_cast<const typename T::Bits*>(a.weight) + begin * size;
  const auto* const stop = filter + (end - begin) * size;
  const auto first_lanes = [&](const auto* p, int lanes) SLIM_INLINED {
    fetch_ahead(p);
    return stop - p < kLanes ? load(p, lanes) : lane_index() < uint32_t(lanes) ? load(p) : U{};
  };
  for (int64_t f = begin; f < end; ++f, filter += size) {
    float squares = 0;
    if (a.is_channels_last) {
      const int64_t vectors = a.channels / kLanes, rest = a.channels % kLanes;
      for (const auto* row = filter; row < filter + size; row += a.channels) {
        const auto whole = [&](int64_t i) SLIM_INLINED { return load(row + i * kLanes); };
        const auto last = [&](int64_t)
                              SLIM_INLINED { return first_lanes(row + vectors * kLanes, rest); };
        const float map = join_lanes<kPower>(join_sizes<kPower>(
            join_rows<T, kPower>(vectors, whole), join_rows<T, kPower>(rest > 0, last)));
        squares += map * map;
      }
    } else {
      each_vector(0, a.positions, [&](int64_t p, int lanes) SLIM_INLINED {
        const F map = join_rows<T, kPower>(a.channels, [&](int64_t c) SLIM_INLINED {
          return first_lanes(filter + c * a.positions + p, lanes);
        });
        squares += join_lanes<1>(map * map);
      });
    }
    a.norms[f] = __builtin_sqrtf(squares);
  }
}

}  // namespace slimtorch::SLIM_TARGET
