// The reductions of the CPU. python/slimtorch/ops/spread.py and scores.py say what they compute.
#pragma once

#include <cmath>

#include "cpu/layout.h"

namespace slimtorch::cpu {

inline Tensor channel_deviations(Tensor x) {
  const Dtype dtype = float_dtype("x", x);
  check_rank("x", x, 3);
  const int64_t channels = x.size(1), positions = x.size(0) * x.size(2);
  check_range("the number of values", x.numel(), 1, INT64_MAX);
  const int64_t slices =
      std::min<int64_t>(torch::stable::get_num_threads(), ceil_div(x.numel(), 2 * Device::kGrain));
  const int64_t pitch = 2 * channels + 512;  // keeps each thread's sums out of the others' pages
  std::vector<double> moments(slices * pitch);
  Device::each_slice(slices, [&](int64_t slice) {
    double* own = moments.data() + slice * pitch;
    active->sum_moments({dtype, x.const_data_ptr(), channels, x.size(2), own, own + channels},
                        positions * slice / slices, positions * (slice + 1) / slices);
  });
  Tensor out = torch::stable::new_empty(x, {channels}, ScalarType::Float);
  float* deviations = writable<float>(out);
  for (int64_t c = 0; c < channels; ++c) {
    double mean = 0, square = 0;
    for (int64_t at = c; at < slices * pitch; at += pitch)
      mean += moments[at] / positions, square += moments[at + channels] / positions;
    const double variance = square - mean * mean;
    deviations[c] = variance > 0 ? std::sqrt(variance) : 0;
  }
  return out;
}

inline Tensor attention_norms(std::vector<Tensor> weights, int64_t power) {
  check_range("the number of weights", weights.size(), 1, INT64_MAX);
  check_range("power", power, 0, 2);
  std::vector<AttentionArgs> layers;
  int64_t filters = 0, values = 0;
  for (Tensor& weight : weights) {
    STD_TORCH_CHECK(weight.is_cpu() && weight.dim() > 1 && weight.numel() > 0,
                    "a weight must be (filters, channels, ...) and on the CPU");
    const int64_t channels = weight.size(1), positions = weight.numel() / weight.size(0) / channels;
    const bool is_planar = settle_layout(weight) || channels == 1;
    layers.push_back({dtype_of("a weight", weight), weight.const_data_ptr(), channels, positions,
                      !is_planar || positions == 1, int(power)});
    filters += weight.size(0), values += weight.numel();
  }
  Tensor out = torch::stable::new_empty(weights[0], {filters}, ScalarType::Float);
  float* norms = writable<float>(out);
  std::vector<int64_t> counts;
  for (size_t i = 0; i < layers.size(); ++i)
    layers[i].norms = norms, norms += counts.emplace_back(weights[i].size(0));
  // A thread takes the filters that start within its share of all the values.
  torch::stable::parallel_for(0, values, 2 * Device::kGrain, [&](int64_t begin, int64_t end) {
    for (size_t i = 0; i < layers.size() && end > 0; ++i) {
      const int64_t size = layers[i].channels * layers[i].positions;
      const int64_t first = ceil_div(std::max<int64_t>(begin, 0), size);
      const int64_t stop = std::min(ceil_div(end, size), counts[i]);
      if (first < stop) active->attention_norms(layers[i], first, stop);
      begin -= counts[i] * size, end -= counts[i] * size;
    }
  });
  return out;
}

}  // namespace slimtorch::cpu
