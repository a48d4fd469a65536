// The CUDA kernels as host functions. Each enqueues its work on `stream` and returns at once.
#pragma once

#include "binary/args.h"
#include "codec/args.h"
#include "fields/args.h"
#include "fixed/args.h"
#include "spread/args.h"

namespace slimtorch::cuda {

struct Launcher {
  void* stream = nullptr;

  void encode(const EncodeArgs& args, int64_t* words) const;
  void decode(const DecodeArgs& args) const;
  void summarise(const StatsArgs& args) const;
  void share_out(const StatsGradientArgs& args) const;
  void pack_mask(const PackMaskArgs& args) const;
  void unpack_mask(const UnpackMaskArgs& args) const;
  void pack_indices(const IndexArgs& args) const;
  void unpack_indices(const IndexArgs& args) const;
  void spread(const SpreadArgs& args) const;
  void encode_fixed(const FixedEncodeArgs& args) const;
  void decode_fixed(const FixedDecodeArgs& args) const;
  void apply_gate(const GateArgs& args) const;
  void pointwise(const StageArgs& args, int64_t pixels) const;
};

}  // namespace slimtorch::cuda
