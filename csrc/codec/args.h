// The arguments of the codec's kernels.
#pragma once

#include "codec/geometry.h"
#include "common/dtypes.h"
#include "derive/args.h"

namespace slimtorch {

enum Difference { kNoDifference, kMaxMin, kMaxMean, kMeanMin };
enum Representative { kMean, kMax, kMin };

struct Method {
  bool graded;
  Difference difference;
  Representative representative;
  bool keeps_max, keeps_min;  // in the partial form, which is off when neither is kept
};

// What the encoder and the decoder must agree on.
struct Codec {
  Dtype dtype;
  Geometry geometry;
  Method method;
  const float* thresholds;  // (channels), then the partial form's (channels)
  Divisor channels, channel_stride;
  uint64_t seed;

  SLIM_INLINE int64_t channel(const Group& group) const {
    if (channels.value == 1) return 0;
    return channels.divide(channel_stride.divide(group.origin + group.phase).quotient).remainder;
  }
};

// A row of the table: where a tile's record starts, and the two bits of each group's form.
struct TileEntry {
  int64_t start;
  uint32_t form_low, form_high;
};

// No group takes more than its raw values and the partial form's two positions.
SLIM_INLINE constexpr int max_record_words(int group_size, int value_bits) {
  return group_size * value_bits + 12;
}

// One word follows the last record, so that a field can always be read with its next word.
constexpr int kPaddingWords = 1;

struct EncodeArgs {
  Codec codec;
  const void* x;
  TileEntry* table;
  uint32_t* data;
};

struct DecodeArgs {
  Codec codec;
  const TileEntry* table;
  const uint32_t* data;
  int64_t words;
  const void* gradient;  // if given, `out` gets it where the packed value is not zero, and else 0
  void* out;
  Derivation derivation;  // empty if there is a gradient
};

struct StatsArgs {
  Dtype dtype;
  Geometry geometry;
  const void* x;
  void* out;  // (3, groups): min, max, mean
};

struct StatsGradientArgs {
  Dtype dtype;
  Geometry geometry;
  const void *x, *stats, *gradient;  // the last two are (3, groups)
  void* out;                         // the gradient of x
};

}  // namespace slimtorch
