#include "binding/ops.h"
#include "cpu/binary_ops.h"
#include "cpu/device.h"
#include "cpu/reduce_ops.h"
#include "cpu/separable_ops.h"

STABLE_TORCH_LIBRARY_IMPL(slimtorch, CPU, library) {
  slimtorch::Ops<slimtorch::cpu::Device>::register_in(library);
  library.impl("pack_signs", TORCH_BOX(&slimtorch::cpu::pack_signs));
  library.impl("unpack_signs", TORCH_BOX(&slimtorch::cpu::unpack_signs));
  library.impl("pack_weight", TORCH_BOX(&slimtorch::cpu::pack_weight));
  library.impl("relayout", TORCH_BOX(&slimtorch::cpu::relayout));
  library.impl("channel_deviations", TORCH_BOX(&slimtorch::cpu::channel_deviations));
  library.impl("attention_norms", TORCH_BOX(&slimtorch::cpu::attention_norms));
  library.impl("binary_chain", TORCH_BOX(&slimtorch::cpu::binary_chain));
  library.impl("separable_conv", TORCH_BOX(&slimtorch::cpu::separable_conv));
}
