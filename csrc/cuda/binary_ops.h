// The binary op that needs CUDA. The others are Triton kernels.
#pragma once

#include "binding/binary_arguments.h"

namespace slimtorch::cuda {

template <class Device>
void binary_pointwise(Optional out, Optional out_bits, Tensor bits, Optional floats, Tensor weight,
                      Optional terms, Optional threshold, std::string text, int64_t dtype) {
  const std::vector<Spec> specs = read_specs(text);
  check_length("spec", specs, 1);
  check_bits(bits, specs[0].in_channels);
  StageArgs a{
      stage_of(specs[0], bits.size(1), bits.size(2), weight, terms ? &*terms : nullptr, bits)};
  STD_TORCH_CHECK(a.is_pointwise && !a.skips() && !a.is_inner,
                  "the stage must be pointwise, of stride 1, and round its results");
  STD_TORCH_CHECK(a.has_shortcut == bool(floats), "floats go with a shortcut, and only with one");
  STD_TORCH_CHECK(!(a.cuts && out), "a stage with cuts gives only bits");
  const ScalarType type = scalar_type_of(dtype);
  const int64_t pixels = bits.size(0) * a.pixels();
  a.dtype = a.cuts ? Dtype::kBool : Dtype(dtype);
  a.in = readable<uint32_t>(bits);
  a.threshold =
      optional_buffer<float>("threshold", threshold, ScalarType::Int, a.out_channels, bits);
  a.shortcut = optional_buffer<void>("floats", floats, type, pixels * a.in_channels, bits);
  a.out = const_cast<void*>(optional_buffer<void>("out", out, type, pixels * a.out_channels, bits));
  a.bits = const_cast<uint32_t*>(optional_buffer<uint32_t>(
      "out_bits", out_bits, ScalarType::Int, pixels * words_of(a.out_channels), bits));
  Device(bits).pointwise(a, pixels);
}

}  // namespace slimtorch::cuda
