// The ops, for any Device: each checks its arguments, allocates and runs the device's kernel.
// python/slimtorch/ops defines their schemas and says what the arguments mean.
#pragma once

#include <optional>
#include <tuple>

#include "binding/tensors.h"
#include "codec/args.h"
#include "fields/args.h"
#include "spread/args.h"

namespace slimtorch {

inline Geometry geometry_of(const Tensor& x, const Ints& window) {
  STD_TORCH_CHECK(window.size() == 1 || window.size() == 3, "window must have 1 or 3 entries, got ",
                  window.size());
  check_rank("x", x, window.size() + 2);
  int64_t size = 1;
  for (int64_t extent : window) {
    check_range("a window's extent", extent, 1, kMaxGroup);
    size *= extent;
  }
  check_range("a group's size", size, 1, kMaxGroup);
  const int64_t* shape = x.sizes().data();
  return window.size() == 1 ? Geometry::runs(shape, size) : Geometry::windows(shape, window.data());
}

inline Codec codec_of(const Tensor& x, const Ints& window, const Tensor& thresholds,
                      int64_t channel_stride, const Ints& method, int64_t seed) {
  check_rank("thresholds", thresholds, 2);
  const int64_t channels = std::max<int64_t>(thresholds.size(1), 1);
  check_buffer("thresholds", thresholds, ScalarType::Float, 2 * channels, x);
  check_length("method", method, 5);
  check_range("difference", method[1], kNoDifference, kMeanMin);
  check_range("representative", method[2], kMean, kMin);
  return {float_dtype("x", x),
          geometry_of(x, window),
          {method[0] != 0, Difference(method[1]), Representative(method[2]), method[3] != 0,
           method[4] != 0},
          readable<float>(thresholds),
          channels,
          channel_stride,
          uint64_t(seed)};
}

inline Pooling pooling_of(const Tensor& indices, const Ints& input, const Ints& window,
                          const Ints& stride, const Ints& padding) {
  check_rank("indices", indices, 5);
  check_buffer("indices", indices, ScalarType::Long, indices.numel(), indices);
  for (const Ints* values : {&input, &window, &stride, &padding})
    check_length("a pooling argument", *values, 3);
  Pooling pooling{indices.numel(), indices.size(4)};
  int64_t codes = 1;
  for (int d = 0; d < 3; ++d) {
    check_range("a window's extent", window[d], 1, INT32_MAX / codes);
    codes *= window[d];
    pooling.output[d] = indices.size(d + 1);
    pooling.input[d] = input[d];
    pooling.window[d] = window[d];
    pooling.stride[d] = stride[d];
    pooling.padding[d] = padding[d];
  }
  pooling.width = 64 - __builtin_clzll(codes);
  return pooling;
}

inline const void* gradient_of(const std::optional<Tensor>& gradient, const Tensor& out) {
  if (!gradient) return nullptr;
  check_buffer("gradient", *gradient, out.scalar_type(), out.numel(), out);
  return gradient->const_data_ptr();
}

template <class Device>
struct Ops {
  static std::tuple<Tensor, Tensor, Tensor> encode(Tensor x, Ints window, Tensor thresholds,
                                                   int64_t channel_stride, Ints method,
                                                   int64_t seed) {
    const Codec codec = codec_of(x, window, thresholds, channel_stride, method, seed);
    Device device(x);
    const int64_t tiles = codec.geometry.tiles();
    // A writer may touch one word past its record.
    const int64_t tile_words = max_record_words(codec.geometry.size, 8 * x.element_size()) + 1;
    Tensor table = torch::stable::new_empty(x, {tiles, 2}, ScalarType::Long);
    Tensor scratch =
        torch::stable::new_empty(x, {tiles * tile_words + kPaddingWords}, ScalarType::Int);
    Tensor words = torch::stable::new_empty(x, {1}, ScalarType::Long);
    const EncodeArgs args{codec, x.const_data_ptr(), writable<TileEntry>(table),
                          writable<uint32_t>(scratch)};
    return {table, device.encode(args, scratch, tile_words, writable<int64_t>(words)), words};
  }

  static void decode(Tensor out, Ints window, Tensor thresholds, int64_t channel_stride,
                     Ints method, int64_t seed, Tensor table, Tensor data,
                     std::optional<Tensor> gradient) {
    const Codec codec = codec_of(out, window, thresholds, channel_stride, method, seed);
    check_buffer("table", table, ScalarType::Long, 2 * codec.geometry.tiles(), out);
    check_buffer("data", data, ScalarType::Int, data.numel(), out);
    if (out.numel() == 0) return;
    check_range("the length of data", data.numel(), 1 + kPaddingWords, INT64_MAX);
    Device device(out);
    device.prepare(out);
    device.decode({codec, readable<TileEntry>(table), readable<uint32_t>(data), data.numel(),
                   gradient_of(gradient, out), out.mutable_data_ptr()});
  }

  static Tensor group_stats(Tensor x, Ints window) {
    const Dtype dtype = float_dtype("x", x);
    const Geometry geometry = geometry_of(x, window);
    Device device(x);
    Tensor out = torch::stable::new_empty(x, {3, geometry.groups});
    device.prepare(out);
    device.summarise({dtype, geometry, x.const_data_ptr(), out.mutable_data_ptr()});
    return out;
  }

  static Tensor channel_thresholds(Tensor x, double scale, double limit) {
    const Dtype dtype = float_dtype("x", x);
    check_rank("x", x, 3);
    const int64_t channels = x.size(1), positions = x.size(0) * x.size(2);
    check_range("the number of values in a channel", positions, 1, int64_t{1} << 39);
    Device device(x);
    Tensor out = torch::stable::new_empty(x, {2, channels}, ScalarType::Float);
    device.spread({dtype, x.const_data_ptr(), channels, positions, x.size(2), float(scale),
                   float(limit), writable<float>(out)});
    return out;
  }

  static Tensor pack_mask(Tensor x, double low, double high) {
    const Dtype dtype = float_or_bool_dtype("x", x);
    Device device(x);
    Tensor mask = torch::stable::new_empty(x, {ceil_div(x.numel(), 8)}, ScalarType::Byte);
    device.pack_mask(
        {dtype, x.const_data_ptr(), x.numel(), float(low), float(high), writable<uint8_t>(mask)});
    return mask;
  }

  static void unpack_mask(Tensor out, Tensor mask, Tensor levels, std::optional<Tensor> gradient) {
    const Dtype dtype = float_or_bool_dtype("out", out);
    check_buffer("mask", mask, ScalarType::Byte, ceil_div(out.numel(), 8), out);
    check_buffer("levels", levels, out.scalar_type(), 2, out);
    Device device(out);
    device.prepare(out);
    device.unpack_mask({dtype, readable<uint8_t>(mask), levels.const_data_ptr(),
                        gradient_of(gradient, out), out.numel(), out.mutable_data_ptr()});
  }

  static Tensor pack_indices(Tensor indices, Ints input, Ints window, Ints stride, Ints padding) {
    const Pooling pooling = pooling_of(indices, input, window, stride, padding);
    Device device(indices);
    Tensor fields = torch::stable::new_empty(indices, {ceil_div(pooling.count, 8) * pooling.width},
                                             ScalarType::Byte);
    device.pack_indices(
        {pooling, const_cast<int64_t*>(readable<int64_t>(indices)), writable<uint8_t>(fields)});
    return fields;
  }

  static void unpack_indices(Tensor out, Ints input, Ints window, Ints stride, Ints padding,
                             Tensor fields) {
    const Pooling pooling = pooling_of(out, input, window, stride, padding);
    check_buffer("fields", fields, ScalarType::Byte, ceil_div(pooling.count, 8) * pooling.width,
                 out);
    Device device(out);
    device.prepare(out);
    device.unpack_indices(
        {pooling, writable<int64_t>(out), const_cast<uint8_t*>(readable<uint8_t>(fields))});
  }

  template <class Library>
  static void register_in(Library& library) {
    library.impl("encode", TORCH_BOX(&encode));
    library.impl("decode", TORCH_BOX(&decode));
    library.impl("group_stats", TORCH_BOX(&group_stats));
    library.impl("channel_thresholds", TORCH_BOX(&channel_thresholds));
    library.impl("pack_mask", TORCH_BOX(&pack_mask));
    library.impl("unpack_mask", TORCH_BOX(&unpack_mask));
    library.impl("pack_indices", TORCH_BOX(&pack_indices));
    library.impl("unpack_indices", TORCH_BOX(&unpack_indices));
  }
};

}  // namespace slimtorch
