// Checks the arguments of the binary ops. python/slimtorch/ops/stages.py says what they mean.
#pragma once

#include <array>
#include <charconv>
#include <string>

#include "binary/args.h"
#include "binding/arguments.h"

namespace slimtorch {

// As `Spec` in Python.
struct Spec {
  int64_t in_channels, out_channels, groups;
  int64_t kernel[2], stride[2], before[2], after[2], dilation[2];
  int64_t has_shortcut, is_inner, has_threshold, terms;

  static constexpr int64_t kCuts = 4;
};
constexpr size_t kSpecLength = sizeof(Spec) / sizeof(int64_t);

struct ChainArgs {
  std::vector<Stage> stages;
  const float* threshold;  // of the first stage
  Dtype input_dtype, dtype;
  bool is_packed, from_planar, to_planar;
  int64_t images, input_bytes, output_bytes;  // bytes of one image
  const void* x;
  void* out;
};

inline std::vector<Spec> read_specs(const std::string& text) {
  std::vector<Spec> specs;
  specs.reserve(text.size() / (2 * kSpecLength));
  const char *at = text.c_str(), *const end = at + text.size();
  do {
    int64_t numbers[kSpecLength];
    for (size_t i = 0; i < kSpecLength; ++i) {
      const auto [next, error] = std::from_chars(at, end, numbers[i]);
      STD_TORCH_CHECK(error == std::errc{} && *next == (i + 1 < kSpecLength ? ' ' : ';'),
                      "specs must be ", kSpecLength, " numbers and a semicolon a stage, got '",
                      text, "'");
      at = next + 1;
    }
    std::memcpy(&specs.emplace_back(), numbers, sizeof numbers);
  } while (at < end);
  return specs;
}

inline ScalarType scalar_type_of(int64_t dtype) {
  check_range("dtype", dtype, 0, 2);
  return std::array{ScalarType::Float, ScalarType::BFloat16, ScalarType::Half}[dtype];
}

// Floats are stored as int32, so that casting a model leaves them alone.
template <class T>
const T* stored(const char* name, const Tensor& t, int64_t count, const Tensor& peer) {
  check_buffer(name, t, ScalarType::Int, count, peer);
  return readable<T>(t);
}

inline Axis axis_of(const Spec& spec, int d, int64_t in) {
  for (int64_t value : {spec.kernel[d], spec.stride[d], spec.dilation[d]})
    check_range("a kernel size, stride or dilation", value, 1, INT32_MAX);
  for (int64_t value : {spec.before[d], spec.after[d]}) check_range("padding", value, 0, INT32_MAX);
  const int64_t padded = in + spec.before[d] + spec.after[d];
  const int64_t span = spec.dilation[d] * (spec.kernel[d] - 1) + 1;
  STD_TORCH_CHECK(in > 0 && padded >= span, "input has a side of ", in, ", or ", padded,
                  " with padding, which is too small for a kernel that spans ", span);
  return {spec.kernel[d],
          spec.stride[d],
          spec.before[d],
          spec.dilation[d],
          in,
          (padded - span) / spec.stride[d] + 1};
}

inline Stage stage_of(const Spec& spec, int64_t height, int64_t width, const Tensor& weight,
                      const Tensor* terms, const Tensor& peer) {
  for (int64_t value : {spec.in_channels, spec.out_channels})
    check_range("a number of channels", value, 1, kMaxFanIn);
  check_range("terms", spec.terms, terms ? 1 : 0, terms ? Spec::kCuts : 0);
  STD_TORCH_CHECK(spec.groups > 0 && spec.in_channels % spec.groups == 0 &&
                      spec.out_channels % spec.groups == 0,
                  "groups must divide both numbers of channels, got ", spec.groups);
  Stage s{spec.in_channels, spec.out_channels, spec.groups};
  s.y = axis_of(spec, 0, height), s.x = axis_of(spec, 1, width);
  s.has_shortcut = spec.has_shortcut, s.is_inner = spec.is_inner;
  const int64_t taps = s.taps(), channels = s.out_channels;
  check_range("the number of taps", taps, 1, kMaxFanIn);
  const bool is_padded = spec.before[0] || spec.before[1] || spec.after[0] || spec.after[1];
  s.is_depthwise = s.groups == s.in_channels;
  s.is_pointwise =
      !s.is_depthwise && s.groups == 1 && taps == 1 && !is_padded && !(s.has_shortcut && s.skips());
  STD_TORCH_CHECK(
      spec.terms != Spec::kCuts || (!s.has_shortcut && (s.is_depthwise || s.is_pointwise)),
      "a stage with cuts must be depthwise or pointwise, and have no shortcut");
  s.fan_in = taps * (s.in_channels / s.groups);
  check_range("the number of inputs to a sum", s.fan_in, 1, kMaxFanIn);
  s.planes = 65 - __builtin_clzll(s.fan_in);
  s.share = 1.0f / ceil_div(s.in_channels, channels);
  s.weight = stored<uint32_t>(
      "weight", weight, s.is_depthwise ? taps * words_of(channels) : words_of(s.fan_in) * channels,
      peer);
  if (spec.terms == Spec::kCuts) {
    s.cuts = stored<uint32_t>("cuts", *terms, (s.planes + 1) * words_of(channels), peer);
  } else if (terms) {
    s.shift = stored<float>("terms", *terms, spec.terms * channels, peer);
    if (spec.terms > 1) s.scale = s.shift + channels;
    if (spec.terms > 2) s.slope = s.scale + channels;
  }
  return s;
}

inline void check_bits(const Tensor& bits, int64_t channels) {
  check_rank("bits", bits, 4);
  check_buffer("bits", bits, ScalarType::Int,
               bits.size(0) * bits.size(1) * bits.size(2) * words_of(channels), bits);
}

// The stages for an input of `height` by `width`, and the first one's threshold.
inline void read_stages(ChainArgs& chain, const std::vector<Tensor>& tensors,
                        const std::vector<Spec>& specs, int64_t height, int64_t width,
                        const Tensor& peer) {
  size_t used = 0;
  const auto next = [&]() -> const Tensor& {
    STD_TORCH_CHECK(used < tensors.size(), "specs need more than ", used, " tensors");
    return tensors[used++];
  };
  chain.stages.reserve(specs.size());
  for (const Spec& spec : specs) {
    Stage* before = chain.stages.empty() ? nullptr : &chain.stages.back();
    (before ? before->threshold : chain.threshold) =
        spec.has_threshold ? stored<float>("threshold", next(), spec.in_channels, peer) : nullptr;
    STD_TORCH_CHECK(!before || before->out_channels == spec.in_channels, "a stage that takes ",
                    spec.in_channels, " channels got ", before->out_channels);
    STD_TORCH_CHECK(
        !spec.has_shortcut ||
            (before ? !before->cuts : !chain.is_packed && chain.input_dtype == chain.dtype),
        "a shortcut needs floats of the output's dtype");
    const Tensor& weight = next();
    const Stage& s = chain.stages.emplace_back(
        stage_of(spec, height, width, weight, spec.terms ? &next() : nullptr, peer));
    height = s.y.out, width = s.x.out;
  }
  check_length("tensors", tensors, used);
}

}  // namespace slimtorch
