// The binary ops of the CPU. On a GPU these are Triton kernels and cuda/binary_ops.h.
#pragma once

#include "cpu/chain.h"
#include "cpu/device.h"

namespace slimtorch::cpu {

// Shares out the pixels of so many values, for a kernel that does little but move them.
template <class Kernel, class Args>
void each_band(int64_t values, int64_t channels, const Kernel& kernel, const Args& args) {
  if (values > 0)
    torch::stable::parallel_for(0, values / channels, ceil_div(4 * Chain::kGrain, channels),
                                [&](int64_t begin, int64_t end) { kernel(args, begin, end); });
}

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
  each_band(x.numel(), channels, binary_kernels().pack, args);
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
  each_band(out.numel(), channels, binary_kernels().unpack, args);
  return out;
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

inline Tensor relayout(Tensor x, bool planar) {
  check_rank("x", x, 4);
  const Dtype dtype = dtype_of("x", x);
  Tensor out = new_images(x, x.size(1), x.size(2), x.size(3), x.scalar_type(), planar);
  if (!(planar ? is_channels_last(x) : x.is_contiguous())) return torch::stable::copy_(out, x);
  Device(x).prepare(out);
  const TransposeArgs args{dtype,  x.size(1),          x.size(2) * x.size(3),
                           planar, x.const_data_ptr(), out.mutable_data_ptr()};
  each_band(x.numel(), args.channels, binary_kernels().transpose, args);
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
  const auto pack_filters = [&](int, int64_t begin, int64_t end) {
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
  };
  each_band(weight.numel(), fan_in, pack_filters, 0);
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
