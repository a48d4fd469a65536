// The two layouts of an (images, channels, height, width) tensor, and the op that changes them.
#pragma once

#include "cpu/chain.h"
#include "cpu/device.h"

namespace slimtorch::cpu {

// Shares out the pixels of so many values, for a kernel that does little but move them.
template <class Body>
void each_band(int64_t values, int64_t channels, const Body& body) {
  if (values > 0)
    torch::stable::parallel_for(0, values / channels, ceil_div(4 * Chain::kGrain, channels), body);
}

// Whether a tensor of any rank has its second dimension innermost, the rest in order, and no gaps.
inline bool is_channels_last(const Tensor& x) {
  int64_t stride = 1;
  const auto follows = [&](int64_t d) {
    return x.size(d) == 1 || x.stride(d) == std::exchange(stride, stride * x.size(d));
  };
  bool is_dense = follows(1);
  for (int64_t d = x.dim() - 1; d > 1; --d) is_dense &= follows(d);
  return is_dense && follows(0);
}

// Makes `x` dense. Returns whether it is then contiguous, and not channels_last.
inline bool settle_layout(Tensor& x) {
  if (is_channels_last(x)) return false;
  if (!x.is_contiguous()) x = torch::stable::contiguous(x);
  return true;
}

inline void check_input_channels(const Tensor& x, int64_t channels) {
  check_rank("input", x, 4);
  STD_TORCH_CHECK(x.size(1) == channels, "input must have ", channels, " channels, got ",
                  x.size(1));
}

// As many images as `x` has.
inline Tensor new_images(const Tensor& x, int64_t channels, int64_t height, int64_t width,
                         ScalarType type, bool planar) {
  using torch::headeronly::MemoryFormat;
  return torch::stable::empty({x.size(0), channels, height, width}, type, {}, x.device(), {},
                              planar ? MemoryFormat::Contiguous : MemoryFormat::ChannelsLast);
}

inline Tensor relayout(Tensor x, bool planar) {
  check_rank("x", x, 4);
  const Dtype dtype = dtype_of("x", x);
  Tensor out = new_images(x, x.size(1), x.size(2), x.size(3), x.scalar_type(), planar);
  if (!(planar ? is_channels_last(x) : x.is_contiguous())) return torch::stable::copy_(out, x);
  Device(x).prepare(out);
  const TransposeArgs args{dtype,  x.size(1),          x.size(2) * x.size(3),
                           planar, x.const_data_ptr(), out.mutable_data_ptr()};
  each_band(x.numel(), args.channels,
            [&](int64_t begin, int64_t end) { binary_kernels().transpose(args, begin, end); });
  return out;
}

}  // namespace slimtorch::cpu
