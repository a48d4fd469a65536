// Pointwise convolution on the CPU. A lane holds an output channel; a pixel's word is broadcast,
// XORed with a vector of weights and counted. A block of pixels by vectors stays in registers.
#pragma once

#include "binary/cpu_finish.h"

namespace slimtorch::SLIM_TARGET {

constexpr int kBlockPixels = 4, kBlockVectors = kLanes == 16 ? 4 : 2;

// Calls sink(pixel, channel, lanes, disagreements) for each vector of the block at `channel`.
template <int kPixels, int kVectors, class Lanes, class Sink>
SLIM_LANE void count_block(const StageArgs& a, const uint32_t* const* in, int64_t channel,
                           Lanes lanes, Sink sink) {
  const int64_t words = words_of(a.fan_in), pitch = a.out_channels;
  const uint32_t* weight = a.weight + channel;
  U counts[kPixels * kVectors] = {};
  for (int64_t k = 0; k < words;) {
    U tallies[kPixels * kVectors] = {};
    for (const int64_t stop = lesser(k + kMaxTallies, words); k < stop; ++k, weight += pitch) {
      decltype(operand(U{})) weights[kVectors];
      SLIM_UNROLL
      for (int v = 0; v < kVectors; ++v) weights[v] = operand(load(weight + v * kLanes, lanes));
      SLIM_UNROLL
      for (int p = 0; p < kPixels; ++p) {
        const auto word = operand(splat(in[p][k]));
        SLIM_UNROLL
        for (int v = 0; v < kVectors; ++v) tallies[p * kVectors + v] += tally(word, weights[v]);
      }
    }
    SLIM_UNROLL
    for (int i = 0; i < kPixels * kVectors; ++i) counts[i] += total(tallies[i]);
    if (kMaxTallies >= kMaxFanIn) break;
  }
  SLIM_UNROLL
  for (int i = 0; i < kPixels * kVectors; ++i)
    sink(i / kVectors, channel + i % kVectors * kLanes, lanes, counts[i]);
}

template <int kPixels, class Sink>
SLIM_LANE void count_channels(const StageArgs& a, const uint32_t* const* in, int64_t begin,
                              int64_t end, Sink sink) {
  constexpr int kWidth = kBlockVectors * kLanes;
  for (; begin + kWidth <= end; begin += kWidth)
    count_block<kPixels, kBlockVectors>(a, in, begin, Whole{}, sink);
  each_vector(begin, end, [&](int64_t c, auto lanes) SLIM_INLINED {
    count_block<kPixels, 1>(a, in, c, lanes, sink);
  });
}

template <int kPixels, class Sink>
SLIM_LANE void count_pixels(const StageArgs& a, int64_t first, Sink sink) {
  const uint32_t* in[kPixels];
  SLIM_UNROLL
  for (int p = 0; p < kPixels; ++p) in[p] = a.in + a.source_of(first + p) * words_of(a.in_channels);
  count_channels<kPixels>(a, in, 0, a.out_channels, sink);
}

template <int kPixels>
__attribute__((noinline)) void measure_pixels(const StageArgs& a, int64_t first,
                                              uint32_t* distances) {
  const int64_t pitch = cpu::distance_pitch(a);
  count_pixels<kPixels>(a, first, [=](int p, int64_t c, int, U count) SLIM_INLINED {
    store(distances + p * pitch + c, count + count);
  });
}

template <int kPixels>
__attribute__((noinline)) void cut_pixels(const StageArgs& a, int64_t first,
                                          const uint32_t* limits) {
  const int64_t words = words_of(a.out_channels);
  uint32_t* const bits = a.bits + first * words;
  count_pixels<kPixels>(a, first, [=](int p, int64_t c, int lanes, U count) SLIM_INLINED {
    put_bits(bits + p * words, c, below(count, load(limits + c)), lanes);
  });
}

inline void cut_pointwise(const StageArgs& a, uint32_t* limits, int64_t begin, int64_t end) {
  const int64_t words = words_of(a.out_channels), pitch = words + cpu::kSlack;
  join_planes(a.cuts, pitch, a.planes, a.out_channels, limits);
  // A distance is twice a count.
  for (int64_t c = 0; c < a.out_channels; c += kLanes)
    store(limits + c, (load(limits + c) + 1u) >> 1);
  clear_tails(a.bits, a.out_channels, begin, end);
  int64_t pixel = begin;
  for (; pixel + kBlockPixels <= end; pixel += kBlockPixels)
    cut_pixels<kBlockPixels>(a, pixel, limits);
  for (; pixel < end; ++pixel) cut_pixels<1>(a, pixel, limits);

  const uint32_t* flips = a.cuts + a.planes * pitch;
  const int64_t step = kLanes % words;
  int64_t phase = 0;
  each_vector(begin * words, end * words, [&](int64_t i, auto lanes) SLIM_INLINED {
    store(a.bits + i, load(a.bits + i, lanes) ^ load(flips + phase), lanes);
    phase += phase + step < words ? step : step - words;
  });
}

inline void pointwise(const StageArgs& a, uint32_t* scratch, int64_t begin, int64_t end) {
  if (a.cuts) return cut_pointwise(a, scratch, begin, end);
  const int64_t pitch = cpu::distance_pitch(a);
  for (int64_t first = begin; first < end; first += cpu::kTilePixels) {
    const int count = lesser<int64_t>(cpu::kTilePixels, end - first);
    int p = 0;
    for (; p + kBlockPixels <= count; p += kBlockPixels)
      measure_pixels<kBlockPixels>(a, first + p, scratch + p * pitch);
    for (; p < count; ++p) measure_pixels<1>(a, first + p, scratch + p * pitch);
    finish(a, scratch, first, count);
  }
}

}  // namespace slimtorch::SLIM_TARGET
