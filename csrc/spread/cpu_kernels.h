// Channel spreads on the CPU, a channel to a lane. Handles channels [32 * begin, 32 * end).
#pragma once

#include "spread/args.h"

namespace slimtorch::SLIM_TARGET {

template <class T>
void spread_channels(const SpreadArgs& args, int64_t begin, int64_t end) {
  const int samples = args.samples();
  const int64_t stride = args.inner.value;
  int64_t offsets[kSpreadSamples];
  for (int k = 0; k < samples; ++k) offsets[k] = args.offset(k);

  for (int64_t channel = begin * 32; channel < lesser(end * 32, args.channels); channel += kLanes) {
    const int lanes = lesser<int64_t>(kLanes, args.channels - channel);
    const auto* x = static_cast<const typename T::Bits*>(args.x) + channel * stride;
    U bits[kSpreadSamples];
    if (stride == 1 && lanes == kLanes) {
      for (int k = 0; k < samples; ++k) bits[k] = load(x + offsets[k]);
    } else {
      for (int k = 0; k < samples; ++k) bits[k] = splat(0u);
      for (int l = 0; l < lanes; ++l)
        for (int k = 0; k < samples; ++k) bits[k][l] = x[l * stride + offsets[k]];
    }
    F sum = splat(0.0f), squares = sum;
    for (int k = 0; k < samples; ++k) {
      const F distance = widen(T{}, bits[k]) - widen(T{}, bits[0]);
      sum += distance;
      squares += distance * distance;
    }
    for (int l = 0; l < lanes; ++l) args.finish(channel + l, sum[l], squares[l]);
  }
}

}  // namespace slimtorch::SLIM_TARGET
