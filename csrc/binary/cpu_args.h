// The binary CPU kernels of one instruction set. Each handles a range on the calling thread.
#pragma once

#include <utility>

#include "binary/args.h"

namespace slimtorch::cpu {

constexpr int kTilePixels = 4;  // whose distances are finished together
constexpr int kSlack = 16;      // words past the end of a scratch row, for the widest vector

// Between (images, channels, pixels) and (images, pixels, channels).
struct TransposeArgs {
  Dtype dtype;
  int64_t channels, pixels;
  bool to_planar;
  const void* in;
  void* out;
};

// Each value of (pixels, channels) is `off`, or where its bit is set `on` or that of `passed`.
struct UnpackSignsArgs {
  Dtype dtype;
  int64_t channels;
  const uint32_t* bits;
  uint32_t off, on;
  const void* passed;
  void* out;
};

// Repeats each channel's bit, for a depthwise convolution with a multiplier.
struct RepeatArgs {
  int64_t in_channels, out_channels;
  const uint32_t* in;
  uint32_t* out;
};

// The words in a row of depthwise outputs, with the places that a stride skips.
SLIM_INLINE int64_t row_words(const Stage& s) {
  return ((s.x.out - 1) * s.x.stride + 1) * words_of(s.out_channels);
}

SLIM_INLINE int64_t distance_pitch(const Stage& s) {
  return words_of(s.out_channels) * 32 + 3 * kSlack;
}

// A tile's distances. A depthwise stage adds a row's bit planes. One that is not pointwise either
// adds the tile's windows, the addresses of their taps, and a pixel of the padding.
SLIM_INLINE int64_t scratch_words(const Stage& s) {
  const int64_t distances = kTilePixels * distance_pitch(s);
  if (s.is_depthwise) return distances + s.planes * (row_words(s) + kSlack);
  if (s.is_pointwise) return distances;
  return distances + kTilePixels * (words_of(s.fan_in) + 1 + 2 * s.taps()) +
         words_of(s.in_channels);
}

// Here each row of `cuts`, and of a depthwise `weight`, runs on cyclically for kSlack words.
struct BinaryKernels {
  void (*pack)(const PackSignsArgs&, int64_t, int64_t);  // these take ranges of pixels
  void (*unpack)(const UnpackSignsArgs&, int64_t, int64_t);
  void (*transpose)(const TransposeArgs&, int64_t, int64_t);
  void (*repeat)(const RepeatArgs&, int64_t, int64_t);
  void (*pointwise)(const StageArgs&, uint32_t* scratch, int64_t, int64_t);
  void (*windowed)(const StageArgs&, uint32_t* scratch, int64_t, int64_t);
  void (*find_corrections)(const Stage&, uint32_t* corrections);
  // Takes a range of output rows.
  void (*depthwise)(const StageArgs&, uint32_t* scratch, int64_t, int64_t);
};

extern const BinaryKernels avx512_binary, avx2_binary, portable_binary;

}  // namespace slimtorch::cpu
