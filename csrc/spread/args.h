// Each channel's standard deviation, from a fixed sample of its values.
#pragma once

#include <cmath>

#include "common/dtypes.h"

namespace slimtorch {

constexpr int kSpreadSamples = 256;

// `x` is a contiguous (outer, channels, inner) tensor.
struct SpreadArgs {
  Dtype dtype;
  const void* x;
  int64_t channels, positions;
  Divisor inner;
  float scale, limit;
  float* out;  // (2, channels): thresholds as the codec takes them, with no partial form

  SLIM_INLINE int samples() const { return lesser<int64_t>(positions, kSpreadSamples); }

  // The offset of sample k in channel 0: one from each 256th of the positions, at a golden-ratio
  // phase, so that no row or column of a feature map is favoured.
  SLIM_INLINE int64_t offset(int k) const {
    const int64_t fraction = k << 16 | (k * 40503 & 0xffff);
    const Division place =
        inner.divide(positions > kSpreadSamples ? fraction * positions >> 24 : k);
    return place.quotient * channels * inner.value + place.remainder;
  }

  // Takes the sums of the samples' distances from the first, and of their squares. A spread that
  // is not finite gives threshold 0.
  SLIM_INLINE void finish(int64_t channel, float sum, float squares) const {
    const float mean = sum / samples(), variance = squares / samples() - mean * mean;
    const float threshold = variance > 0 ? sqrtf(variance) * scale : 0;
    out[channel] = threshold < 0x1p127f ? lesser(threshold, limit) : 0;
    out[channels + channel] = 0;
  }
};

}  // namespace slimtorch
