// The separable convolution of the CPU. python/slimtorch/ops/separable.py says what it computes.
#pragma once

#include "cpu/layout.h"
#include "cpu/separable.h"

namespace slimtorch::cpu {

inline Tensor separable_conv(Tensor x, Tensor depthwise, Tensor pointwise, Optional bias,
                             std::string text, bool planar) {
  const std::vector<Spec> specs = read_specs(text);
  check_length("spec", specs, 1);
  const Spec& spec = specs[0];
  constexpr ScalarType kFloat = ScalarType::Float;
  STD_TORCH_CHECK(x.scalar_type() == kFloat, "input must be float32 for the CPU kernel, got ",
                  x.scalar_type());
  STD_TORCH_CHECK(spec.groups == 1, "groups must be 1 for the CPU kernel, got ", spec.groups);
  check_input_channels(x, spec.in_channels);
  check_rank("depthwise", depthwise, 2);
  SeparableArgs a{spec.in_channels, depthwise.size(1), spec.out_channels,
                  axis_of(spec, 0, x.size(2)), axis_of(spec, 1, x.size(3))};
  for (int64_t value : {a.in_channels, a.inner_channels, a.out_channels, a.taps()})
    check_range("a number of channels or taps", value, 1, kMaxFanIn);
  STD_TORCH_CHECK(a.inner_channels % a.in_channels == 0, "depthwise must have a multiple of ",
                  a.in_channels, " columns, got ", a.inner_channels);
  check_buffer("depthwise", depthwise, kFloat, a.taps() * a.inner_channels, x);
  check_buffer("pointwise", pointwise, kFloat, a.inner_channels * a.out_channels, x);
  a.depthwise = readable<float>(depthwise), a.pointwise = readable<float>(pointwise);
  a.bias = optional_buffer<float>("bias", bias, kFloat, a.out_channels, x);

  const bool from_planar = settle_layout(x);
  Tensor out = new_images(x, a.out_channels, a.y.out, a.x.out, kFloat, planar);
  if (x.size(0) == 0) return out;
  Device(x).prepare(out);
  const bool to_planar = planar && a.y.out * a.x.out > 1;
  Separable(a, {x.size(0), from_planar, to_planar, readable<float>(x), writable<float>(out)})
      .run(x);
  return out;
}

}  // namespace slimtorch::cpu
