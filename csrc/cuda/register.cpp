#include <torch/csrc/stable/accelerator.h>

#include "binding/ops.h"
#include "cuda/binary_ops.h"
#include "cuda/device.h"

namespace slimtorch::cuda {

// Makes a tensor's GPU current and launches on torch's current stream there.
struct CurrentStream : Device {
  explicit CurrentStream(const Tensor& t) : guard(t.get_device_index()) {
    TORCH_ERROR_CODE_CHECK(aoti_torch_get_current_cuda_stream(t.get_device_index(), &stream));
  }

  torch::stable::accelerator::DeviceGuard guard;
};

STABLE_TORCH_LIBRARY_IMPL(slimtorch, CUDA, library) {
  Ops<CurrentStream>::register_in(library);
  library.impl("binary_pointwise", TORCH_BOX(&binary_pointwise<CurrentStream>));
}

}  // namespace slimtorch::cuda
