// Reductions that torch does slowly on a CPU, or with copies of their input.
#pragma once

#include "common/dtypes.h"

namespace slimtorch {

// `x` is a contiguous (outer, channels, inner) tensor. Its positions count through outer and inner.
struct MomentArgs {
  Dtype dtype;
  const void* x;
  int64_t channels;
  Divisor inner;
  double *sums, *squares;  // of each value's distance from its channel's first, added to
};

// A dense weight whose filters are (channels, positions), or else (positions, channels).
struct AttentionArgs {
  Dtype dtype;
  const void* weight;
  int64_t channels, positions;
  bool is_channels_last;
  int power;  // 1, 2, or 0 for the maximum
  float* norms;
};

}  // namespace slimtorch
