// The binary ops of the CPU. On a GPU these are Triton kernels and cuda/binary_ops.h.
#pragma once

#include "cpu/chain.h"
#include "cpu/device.h"

namespace slimtorch::cpu {

inline std::tuple<Tensor, Tensor> pack_signs(Tensor x, Optional threshold, Optional width,
                                             bool with_window) {
  const Dtype dtype = float_dtype("x", x);
  check_rank("x", x, 4);
  const int64_t channels = x.size(3), words = words_of(channels);
  const auto new_bits = [&](int64_t images) {
    return torch::stable::new_empty(x, {images, x.size(1), x.size(2), words}, ScalarType::Int);
  };
  Tensor signs = new_bits(x.size(0)), window = new_bits(with_window ? x.size(0) : 0);
  const PackSignsArgs args{
      dtype,
      channels,
      x.const_data_ptr(),
      optional_buffer<float>("threshold", threshold, ScalarType::Float, channels, x),
      optional_buffer<float>("width", width, ScalarType::Float, channels, x),
      writable<uint32_t>(signs),
      with_window ? writable<uint32_t>(window) : nullptr};
  if (x.numel() > 0)
    torch::stable::parallel_for(
        0, x.numel() / channels, ceil_div(4 * Chain::kGrain, channels),
        [&](int64_t begin, int64_t end) { binary_kernels().pack(args, begin, end); });
  return {signs, window};
}

// Whether an (images, channels, height, width) tensor has its channels innermost, with no gaps.
inline bool is_channels_last(const Tensor& x) {
  int64_t stride = 1;
  for (int d : {1, 3, 2, 0}) {
    if (x.size(d) > 1 && x.stride(d) != stride) return false;
    stride *= x.size(d);
  }
  return true;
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

inline Tensor binary_chain(Tensor x, std::vector<Tensor> tensors, std::string text, int64_t dtype,
                           bool planar) {
  const std::vector<Spec> specs = read_specs(text);
  check_rank("input", x, 4);
  const ScalarType type = scalar_type_of(dtype);
  const int64_t channels = specs[0].in_channels;
  ChainArgs chain{};
  chain.dtype = Dtype(dtype);
  chain.is_packed = x.scalar_type() == ScalarType::Int;
  if (chain.is_packed) {
    check_bits(x, channels);
  } else {
    check_input_channels(x, channels);
    chain.input_dtype = dtype_of("input", x);
    chain.from_planar = settle_layout(x);
  }
  const int rows = chain.is_packed ? 1 : 2;
  read_stages(chain, tensors, specs, x.size(rows), x.size(rows + 1), x);

  const Stage& last = chain.stages.back();
  const int64_t images = chain.images = x.size(0), height = last.y.out, width = last.x.out;
  Tensor out = last.cuts
                   ? torch::stable::new_empty(
                         x, {images, height, width, words_of(last.out_channels)}, ScalarType::Int)
                   : new_images(x, last.out_channels, height, width, type, planar);
  if (images == 0) return out;
  chain.to_planar = planar && !last.cuts && last.pixels() > 1;
  chain.input_bytes = x.numel() / images * x.element_size();
  chain.output_bytes = out.numel() / images * out.element_size();
  chain.x = x.const_data_ptr(), chain.out = out.mutable_data_ptr();
  Device(x).prepare(out);
  Chain(chain).run(x);
  return out;
}

}  // namespace slimtorch::cpu
