// A float depthwise convolution and the pointwise one after it. docs/separable.md gives the layout
// of the weights.
#pragma once

#include <type_traits>
#include <utility>

#include "binary/args.h"

namespace slimtorch {

constexpr int64_t kPanel = 64;   // output channels whose weights are stored together
constexpr int kWindowBlock = 6;  // pixels whose sums stay in registers together

struct SeparableArgs {
  int64_t in_channels, inner_channels, out_channels;
  Axis y, x;
  const float *depthwise, *pointwise, *bias;
  const float* zeros;       // a pixel of the padding
  const uint64_t* offsets;  // of each tap from its window's corner

  SLIM_INLINE int64_t taps() const { return y.kernel * x.kernel; }
  // Whole cache lines, and an odd number so that rows fall into different sets.
  SLIM_INLINE int64_t inner_pitch() const { return (ceil_div(inner_channels, 16) | 1) * 16; }
};

// Memory to prefetch: `bytes` in all, in runs of `run` bytes that start `pitch` bytes apart.
struct Upcoming {
  uintptr_t start;
  int64_t bytes, run = INT64_MAX, pitch = 0;
};

// One call's share. Its pixels count through the images of `in`, and have their channels innermost.
struct SeparableWork {
  int64_t begin, end;                  // output pixels
  int64_t first_channel, end_channel;  // of the output, from the start of a panel
  int64_t tile;                        // pixels in `inner`, in whole blocks
  int64_t skipped;                     // input pixels that would come before `in`
  const float* in;
  float* out;             // pixel `begin`
  float* inner;           // scratch: (tile, inner_pitch)
  const float** windows;  // scratch: (kWindowBlock, taps)
  Upcoming reads, writes;
};

}  // namespace slimtorch
