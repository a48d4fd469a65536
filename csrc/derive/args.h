// What an unpack kernel computes from the values that it restores: a normalisation, then an
// activation function. Either may be absent. Groups are runs, so a lane has one channel.
#pragma once

#include "common/base.h"

namespace slimtorch {

enum class Activation { kNone, kGated, kSmooth };

struct Derivation {
  Divisor channels;
  const float *mean, *rstd;  // (channels); y = (x - mean) * rstd
  const float* affine;       // (2, length): then y = y * weight + bias
  int64_t length;
  bool rowwise;  // whether `affine` goes by the position in a channel, and not by the channel

  // Gated: y where the gate is open. Elsewhere `high` if y is nearer to that, or low + slope * y.
  // Smooth: y * sigmoid(y * (linear + cubic * y^2)), which is SiLU or GELU.
  Activation activation;
  const uint32_t* gate;
  float low, high, slope, linear, cubic;

  SLIM_INLINE bool is_empty() const { return !rstd && !affine && activation == Activation::kNone; }
};

}  // namespace slimtorch
