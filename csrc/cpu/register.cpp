#include "binding/ops.h"
#include "cpu/device.h"

STABLE_TORCH_LIBRARY_IMPL(slimtorch, CPU, library) {
  slimtorch::Ops<slimtorch::cpu::Device>::register_in(library);
}
