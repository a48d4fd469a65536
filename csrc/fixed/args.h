// The arguments of the fixed-rate codec's kernels. docs/format.md defines its buffers.
#pragma once

#include "codec/geometry.h"
#include "common/dtypes.h"
#include "derive/args.h"

namespace slimtorch {

// A rate is in quarters of a bit a value, which are 16-bit units a group.
constexpr int kMaxRate = 32, kMaxShortRate = 9;

SLIM_INLINE constexpr int head_units(int rate) { return rate > kMaxShortRate ? 2 : 1; }

// A kernel that takes each run of 64 values on its own: it reads `in` and writes `out`, if given.
struct RunArgs {
  Dtype dtype;
  Geometry geometry;
  const void* in;
  void* out;
};

// What the encoder and the decoder must agree on. Values behind a shut gate are zeros, or with a
// pivot, they are mirrored in it, which puts them among the others.
struct FixedCodec {
  int rate;
  uint64_t seed;
  const int64_t* counter;  // if given, it changes the seed
  const uint32_t* gate;
  const float* pivot;  // (channels)
  Divisor channels;
};

struct FixedEncodeArgs : RunArgs {
  FixedCodec codec;
  uint16_t* data;      // null for a gate alone
  uint32_t* new_gate;  // if given, it is the codec's gate: shut where x <= low or x >= high
  float low, high;
};

struct FixedDecodeArgs : RunArgs {
  FixedCodec codec;
  const uint16_t* data;
  Derivation derivation;
};

// out is `shut` where the gate is shut. Elsewhere it is `in`, or without that, `open`.
struct GateArgs : RunArgs {
  const uint32_t* gate;
  float shut, open;
};

}  // namespace slimtorch
