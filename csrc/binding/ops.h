// The ops, for any Device: each checks its arguments, allocates and runs the device's kernel.
// python/slimtorch/ops defines their schemas and says what the arguments mean.
#pragma once

#include <tuple>

#include "binding/arguments.h"
#include "spread/args.h"

namespace slimtorch {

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
                     Ints method, int64_t seed, Tensor table, Tensor data, Optional gradient,
                     Optional mean, Optional rstd, Optional affine, bool rowwise, Optional gate,
                     Floats activation) {
    const Codec codec = codec_of(out, window, thresholds, channel_stride, method, seed);
    check_buffer("table", table, ScalarType::Long, 2 * codec.geometry.tiles(), out);
    check_buffer("data", data, ScalarType::Int, data.numel(), out);
    if (out.numel() == 0) return;
    check_range("the length of data", data.numel(), 1 + kPaddingWords, INT64_MAX);
    const Derivation derivation =
        derivation_of(out, codec.geometry, mean, rstd, affine, rowwise, gate, activation);
    STD_TORCH_CHECK(!gradient || derivation.is_empty(), "a gradient takes no derivation");
    Device device(out);
    device.prepare(out);
    device.decode({codec, readable<TileEntry>(table), readable<uint32_t>(data), data.numel(),
                   gradient_of(gradient, out), out.mutable_data_ptr(), derivation});
  }

  static std::tuple<Tensor, Tensor> encode_fixed(Tensor x, int64_t rate, int64_t seed,
                                                 Optional counter, Optional sides, Optional pivot,
                                                 bool rectified) {
    const RunArgs runs = runs_of(x, x.const_data_ptr(), nullptr);
    const FixedCodec codec = fixed_codec_of(x, runs.geometry, rate, seed, counter, sides, pivot);
    STD_TORCH_CHECK(!(rectified && sides), "rectified values make their own gate");
    Device device(x);
    const int64_t tiles = runs.geometry.tiles();
    Tensor data = torch::stable::new_empty(x, {tiles, head_units(rate) + rate, kTileGroups},
                                           ScalarType::Short);
    Tensor gate = new_gate(x, rectified ? tiles : 0);
    device.prepare(data);
    device.encode_fixed({runs, codec, writable<uint16_t>(data),
                         rectified ? writable<uint32_t>(gate) : nullptr, 0, NAN});
    return {data, gate};
  }

  static void decode_fixed(Tensor out, int64_t rate, int64_t seed, Optional counter, Optional sides,
                           Optional pivot, Tensor data, Optional mean, Optional rstd,
                           Optional affine, bool rowwise, Optional gate, Floats activation) {
    const RunArgs runs = runs_of(out, nullptr, out.mutable_data_ptr());
    const FixedCodec codec = fixed_codec_of(out, runs.geometry, rate, seed, counter, sides, pivot);
    check_buffer("data", data, ScalarType::Short,
                 runs.geometry.tiles() * (head_units(rate) + rate) * kTileGroups, out);
    const Derivation derivation =
        derivation_of(out, runs.geometry, mean, rstd, affine, rowwise, gate, activation);
    Device device(out);
    device.prepare(out);
    device.decode_fixed({runs, codec, readable<uint16_t>(data), derivation});
  }

  static Tensor pack_gate(Tensor x, double low, double high) {
    const RunArgs runs = runs_of(x, x.const_data_ptr(), nullptr);
    Device device(x);
    Tensor gate = new_gate(x, runs.geometry.tiles());
    device.encode_fixed({runs, {}, nullptr, writable<uint32_t>(gate), float(low), float(high)});
    return gate;
  }

  static void apply_gate(Tensor out, Tensor gate, double shut, double open, Optional gradient) {
    const RunArgs runs = runs_of(out, gradient_of(gradient, out), out.mutable_data_ptr());
    const GateArgs args{runs, gate_of(gate, runs.geometry, out), float(shut), float(open)};
    Device device(out);
    device.prepare(out);
    device.apply_gate(args);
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

  static Tensor group_stats_backward(Tensor gradient, Tensor x, Tensor stats, Ints window) {
    const Dtype dtype = float_dtype("x", x);
    const Geometry geometry = geometry_of(x, window);
    check_buffer("gradient", gradient, x.scalar_type(), 3 * geometry.groups, x);
    check_buffer("stats", stats, x.scalar_type(), 3 * geometry.groups, x);
    Device device(x);
    Tensor out = torch::stable::new_empty(x, x.sizes());
    device.prepare(out);
    device.share_out({dtype, geometry, x.const_data_ptr(), stats.const_data_ptr(),
                      gradient.const_data_ptr(), out.mutable_data_ptr()});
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

  static void unpack_mask(Tensor out, Tensor mask, Tensor levels, Optional gradient) {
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
    library.impl("encode_fixed", TORCH_BOX(&encode_fixed));
    library.impl("decode_fixed", TORCH_BOX(&decode_fixed));
    library.impl("pack_gate", TORCH_BOX(&pack_gate));
    library.impl("apply_gate", TORCH_BOX(&apply_gate));
    library.impl("group_stats", TORCH_BOX(&group_stats));
    library.impl("group_stats_backward", TORCH_BOX(&group_stats_backward));
    library.impl("channel_thresholds", TORCH_BOX(&channel_thresholds));
    library.impl("pack_mask", TORCH_BOX(&pack_mask));
    library.impl("unpack_mask", TORCH_BOX(&unpack_mask));
    library.impl("pack_indices", TORCH_BOX(&pack_indices));
    library.impl("unpack_indices", TORCH_BOX(&unpack_indices));
  }

 private:
  static Tensor new_gate(const Tensor& x, int64_t tiles) {
    return torch::stable::new_empty(x, {tiles, 2, kTileGroups}, ScalarType::Int);
  }
};

}  // namespace slimtorch
