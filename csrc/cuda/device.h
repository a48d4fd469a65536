// The CUDA kernels as binding/ops.h calls them.
#pragma once

#include "binding/tensors.h"
#include "cuda/launch.h"

namespace slimtorch::cuda {

struct Device : Launcher {
  // The records stay in the scratch buffer: only the GPU knows their length.
  Tensor encode(const EncodeArgs& args, const Tensor& scratch, int64_t, int64_t* words) const {
    Launcher::encode(args, words);
    return scratch;
  }

  void prepare(const Tensor&) const {}
};

}  // namespace slimtorch::cuda
