// Binary convolutions. docs/binary.md gives the layout of the bits; a set bit is -1.
//
// Kernels count an output's distance: its fan-in less its sum. A tap that disagrees adds 2 to it,
// and a tap in the padding 1.
#pragma once

#include "common/dtypes.h"

namespace slimtorch {

constexpr int kMaxPlanes = 24;
constexpr int64_t kMaxFanIn = int64_t{1} << (kMaxPlanes - 2);  // and the most channels

SLIM_INLINE constexpr int64_t words_of(int64_t channels) { return (channels + 31) >> 5; }
SLIM_INLINE constexpr int64_t bytes_of(Dtype dtype) { return dtype == Dtype::kFloat32 ? 4 : 2; }

struct Axis {
  int64_t kernel, stride, before, dilation, in, out;

  // Where the middle of the first window lies in the input.
  SLIM_INLINE int64_t centre() const { return dilation * (kernel - 1) / 2 - before; }
  SLIM_INLINE bool is_padded() const {
    return before > 0 || (out - 1) * stride + (kernel - 1) * dilation >= in;
  }
  SLIM_INLINE bool keeps_places() const { return stride == 1 && centre() == 0 && in == out; }
};

// One convolution and what follows it. Any pointer but `weight` may be null.
struct Stage {
  int64_t in_channels, out_channels, groups, fan_in;
  Axis y, x;
  bool is_depthwise, has_shortcut;
  bool is_pointwise;  // as `Spec.is_pointwise` in Python
  bool is_inner;      // the next stage takes the signs of results that are not yet rounded
  int planes;         // the bits of a distance
  float share;        // of each channel in a shortcut that narrows
  const uint32_t* weight;
  const uint32_t* cuts;  // (planes + 1, words): each channel's limit, and whether to flip its bit
  const float *shift, *scale, *slope;
  const float* threshold;       // of the next stage
  const uint32_t* corrections;  // (taps, out_channels), for the padding in cpu_windows.h

  SLIM_INLINE int64_t taps() const { return y.kernel * x.kernel; }
  SLIM_INLINE int64_t pixels() const { return y.out * x.out; }
  SLIM_INLINE bool skips() const { return y.stride > 1 || x.stride > 1; }
  // The input pixel of a pointwise stage's output pixel. Both count through the batch.
  SLIM_INLINE int64_t source_of(int64_t pixel) const {
    if (!skips()) return pixel;
    const int64_t row = pixel / x.out;
    return (row / y.out * y.in + row % y.out * y.stride) * x.in + pixel % x.out * x.stride;
  }
  SLIM_INLINE bool shortcut_is_identity() const {
    return in_channels == out_channels && y.keeps_places() && x.keeps_places();
  }
};

// Tensors are (images, height, width, channels or words). `out` may be an identity `shortcut`.
struct StageArgs : Stage {
  Dtype dtype;
  const uint32_t* in;
  const void* shortcut;
  void* out;
  uint32_t* bits;
};

struct PackSignsArgs {
  Dtype dtype;
  int64_t channels;
  const void* x;
  const float *threshold, *width;  // null for 0 and for 1
  uint32_t *signs, *window;        // `window` may be null
};

}  // namespace slimtorch
