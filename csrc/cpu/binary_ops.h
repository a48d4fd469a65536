// The binary ops of the CPU. On a GPU these are Triton kernels and cuda/binary_ops.h.
#pragma once

#include "cpu/layout.h"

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
  each_band(x.numel(), channels,
            [&](int64_t begin, int64_t end) { binary_kernels().pack(args, begin, end); });
  return {signs, window};
}

inline Tensor unpack_signs(Tensor bits, int64_t channels, Optional passed, int64_t dtype) {
  check_range("channels", channels, 1, kMaxFanIn);
  check_bits(bits, channels);
  const ScalarType type = scalar_type_of(dtype);
  Tensor out =
      torch::stable::new_empty(bits, {bits.size(0), bits.size(1), bits.size(2), channels}, type);
  Device(out).prepare(out);
  const uint32_t one = std::array{0x3f800000u, 0x3f80u, 0x3c00u}[dtype];
  const UnpackSignsArgs args{Dtype(dtype),
                             channels,
                             readable<uint32_t>(bits),
                             passed ? 0 : one,
                             one | 1u << (8 * bytes_of(Dtype(dtype)) - 1),
                             optional_buffer<void>("passed", passed, type, out.numel(), bits),
                             out.mutable_data_ptr()};
  each_band(out.numel(), channels,
            [&](int64_t begin, int64_t end) { binary_kernels().unpack(args, begin, end); });
  return out;
}

// A depthwise weight is packed as an image whose pixels are its taps. Another is packed filter by
// filter, and the words of a block of filters are then transposed.
inline Tensor pack_weight(Tensor weight, bool is_depthwise) {
  check_rank("weight", weight, 4);
  check_range("the number of weights", weight.numel(), 1, INT64_MAX);
  if (is_depthwise) check_input_channels(weight, 1);
  const Dtype dtype = dtype_of("weight", weight);
  const bool is_planar = settle_layout(weight);
  const int64_t filters = weight.size(0), fan_in = weight.numel() / filters;
  const int64_t words = words_of(is_depthwise ? filters : fan_in);
  Tensor out = is_depthwise ? torch::stable::new_empty(weight, {fan_in, words}, ScalarType::Int)
                            : torch::stable::new_empty(weight, {words, filters}, ScalarType::Int);
  const BinaryKernels& kernels = binary_kernels();
  const char* const values = readable<char>(weight);
  uint32_t* const packed = writable<uint32_t>(out);
  if (is_depthwise) {
    std::vector<char> taps(weight.numel() * bytes_of(dtype));
    kernels.transpose({dtype, filters, fan_in, false, values, taps.data()}, 0, fan_in);
    kernels.pack({dtype, filters, taps.data(), nullptr, nullptr, packed}, 0, fan_in);
    return out;
  }
  const int64_t channels = weight.size(1), taps = fan_in / channels,
                bytes = fan_in * bytes_of(dtype);
  each_band(weight.numel(), fan_in, [&](int64_t begin, int64_t end) {
    constexpr int64_t kBlock = 16;
    std::vector<char> moved(is_planar * bytes);
    std::vector<uint32_t> block(kBlock * words);
    for (int64_t count; begin < end; begin += count) {
      count = std::min(kBlock, end - begin);
      for (int64_t f = 0; f < count; ++f) {
        const char* filter = values + (begin + f) * bytes;
        if (is_planar)
          kernels.transpose({dtype, channels, taps, false, filter, moved.data()}, 0, taps);
        kernels.pack({dtype, fan_in, is_planar ? moved.data() : filter, nullptr, nullptr,
                      block.data() + f * words},
                     0, 1);
      }
      kernels.transpose({Dtype::kFloat32, words, filters, true, block.data(), packed + begin}, 0,
                        count);
    }
  });
  return out;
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
