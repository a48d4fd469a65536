// Makes the CUDA kernels, emulated, serve CPU tensors.
#include "binding/ops.h"
#include "cuda/binary_ops.h"
#include "cuda/device.h"

struct Emulated : slimtorch::cuda::Device {
  explicit Emulated(const slimtorch::Tensor&) {}
};

STABLE_TORCH_LIBRARY_IMPL(slimtorch, CPU, library) {
  slimtorch::Ops<Emulated>::register_in(library);
  library.impl("binary_pointwise", TORCH_BOX(&slimtorch::cuda::binary_pointwise<Emulated>));
}
