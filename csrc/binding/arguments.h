// Checks an op's arguments and gathers them into the structs that kernels take.
#pragma once

#include <optional>

#include "binding/tensors.h"
#include "codec/args.h"
#include "fields/args.h"
#include "fixed/args.h"

namespace slimtorch {

using Optional = std::optional<Tensor>;
using Floats = std::vector<double>;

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

template <class T>
const T* optional_buffer(const char* name, const Optional& t, ScalarType type, int64_t count,
                         const Tensor& peer) {
  if (!t) return nullptr;
  check_buffer(name, *t, type, count, peer);
  return readable<T>(*t);
}

inline const void* gradient_of(const Optional& gradient, const Tensor& out) {
  return optional_buffer<void>("gradient", gradient, out.scalar_type(), out.numel(), out);
}

inline const uint32_t* gate_of(const Optional& gate, const Geometry& geometry, const Tensor& peer) {
  return optional_buffer<uint32_t>("gate", gate, ScalarType::Int,
                                   geometry.tiles() * 2 * kTileGroups, peer);
}

// The channels of an (outer, channels, inner) tensor, which lanes count in 32 bits.
inline int64_t channels_of(const Tensor& x) {
  check_rank("x", x, 3);
  check_range("the number of channels", x.size(1), 0, INT32_MAX);
  return x.size(1);
}

inline RunArgs runs_of(const Tensor& x, const void* in, void* out) {
  return {float_dtype("x", x), geometry_of(x, {kMaxGroup}), in, out};
}

inline FixedCodec fixed_codec_of(const Tensor& x, const Geometry& geometry, int64_t rate,
                                 int64_t seed, const Optional& counter, const Optional& gate,
                                 const Optional& pivot) {
  check_range("rate", rate, 1, kMaxRate);
  STD_TORCH_CHECK(gate || !pivot, "a pivot needs a gate");
  const int64_t channels = channels_of(x);
  return {int(rate),
          uint64_t(seed),
          optional_buffer<int64_t>("counter", counter, ScalarType::Long, 1, x),
          gate_of(gate, geometry, x),
          optional_buffer<float>("pivot", pivot, ScalarType::Float, channels, x),
          channels};
}

inline Derivation derivation_of(const Tensor& out, const Geometry& geometry, const Optional& mean,
                                const Optional& rstd, const Optional& affine, bool rowwise,
                                const Optional& gate, const Floats& activation) {
  Derivation d{};
  if (!mean && !rstd && !affine && !gate && activation.empty()) return d;
  const int64_t channels = channels_of(out), positions = out.size(0) * out.size(2);
  STD_TORCH_CHECK(geometry.size >= lesser<int64_t>(positions, kMaxGroup),
                  "a derivation needs whole runs");
  STD_TORCH_CHECK(rstd || !mean, "a mean needs an rstd");
  if (rowwise) check_range("the length of a row", positions, 0, INT32_MAX);
  d.channels = channels;
  d.rowwise = rowwise;
  d.length = rowwise ? positions : channels;
  d.mean = optional_buffer<float>("mean", mean, ScalarType::Float, channels, out);
  d.rstd = optional_buffer<float>("rstd", rstd, ScalarType::Float, channels, out);
  d.affine = optional_buffer<float>("affine", affine, ScalarType::Float, 2 * d.length, out);
  d.gate = gate_of(gate, geometry, out);
  if (gate) {
    check_length("activation", activation, 3);
    d.activation = Activation::kGated;
    d.low = activation[0], d.high = activation[1], d.slope = activation[2];
  } else if (!activation.empty()) {
    check_length("activation", activation, 2);
    d.activation = Activation::kSmooth;
    d.linear = activation[0], d.cubic = activation[1];
  }
  return d;
}

}  // namespace slimtorch
