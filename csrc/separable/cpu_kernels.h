// out[p][n] = bias[n] + sum over k of inner[p][k] * pointwise[k][n], where
// inner[p][m * C + c] = sum over taps t of in[p's window at t][c] * depthwise[t][m * C + c].
//
// A lane holds a channel. Both sums keep a block of pixels by vectors in registers, and load each
// vector of weights once for the block. The depthwise one reads through a table of pointers, so one
// loop serves every window, border and end of a row. A tile of `inner` stays in the cache while
// each panel of weights passes over it.
#pragma once

#include "separable/cpu_walk.h"
#include "simd/lanes.h"

namespace slimtorch::SLIM_TARGET {

constexpr int kWideVectors = kLanes == 16 ? 4 : 2, kWideLanes = kWideVectors * kLanes;
constexpr int kShortBlock = 2;  // pixels, at the end of a tile

// The last vector of a block that is not wide has only `lanes` lanes.
template <int kVectors>
constexpr bool is_whole(int vector) {
  return kVectors == kWideVectors || vector + 1 < kVectors;
}

// Calls body(vectors, channel, lanes) for the blocks that cover channels [begin, end).
template <class Body>
SLIM_LANE void each_block(int64_t begin, int64_t end, Body body) {
  for (; begin + kWideLanes <= end; begin += kWideLanes)
    body(std::integral_constant<int, kWideVectors>{}, begin, kLanes);
  if constexpr (kWideVectors > 2)
    for (; begin + kLanes < end; begin += 2 * kLanes)
      body(std::integral_constant<int, 2>{}, begin, lesser<int64_t>(kLanes, end - begin - kLanes));
  for (; begin < end; begin += kLanes)
    body(std::integral_constant<int, 1>{}, begin, lesser<int64_t>(kLanes, end - begin));
}

template <int kVectors>
SLIM_LANE F load_vector(const float* p, int vector, int lanes) {
  p += vector * kLanes;
  return is_whole<kVectors>(vector) ? as_float(load(reinterpret_cast<const uint32_t*>(p)))
                                    : load_first(p, lanes);
}

template <int kVectors>
SLIM_LANE void store_vector(float* p, int vector, int lanes, F x) {
  uint32_t* to = reinterpret_cast<uint32_t*>(p + vector * kLanes);
  if (is_whole<kVectors>(vector) || (kLanes < 16 && lanes == kLanes))
    store(to, as_uint(x));
  else
    store_some(to, as_uint(x), 0, lanes);
}

// Row p of `out` becomes start + the sum over steps s of operand(p, s, vector) * row s of `weight`.
template <int kPixels, int kVectors, class Operand>
SLIM_LANE void sum_block(const float* start, const float* weight, int64_t weight_pitch,
                         int64_t steps, float* out, int64_t out_pitch, int pixels, int lanes,
                         Operand operand) {
  F sums[kPixels * kVectors];
  SLIM_UNROLL
  for (int v = 0; v < kVectors; ++v) {
    const F first = load_vector<kVectors>(start, v, lanes);
    SLIM_UNROLL
    for (int p = 0; p < kPixels; ++p) sums[p * kVectors + v] = first;
  }
  int64_t step = 0;
  do {
    F weights[kVectors];
    SLIM_UNROLL
    for (int v = 0; v < kVectors; ++v) weights[v] = load_vector<kVectors>(weight, v, lanes);
    SLIM_UNROLL
    for (int p = 0; p < kPixels; ++p) {
      SLIM_UNROLL
      for (int v = 0; v < kVectors; ++v)
        sums[p * kVectors + v] = fused(operand(p, step, v), weights[v], sums[p * kVectors + v]);
    }
    weight += weight_pitch;
  } while (++step < steps);
  SLIM_UNROLL
  for (int p = 0; p < kPixels; ++p) {
    if (p == pixels) break;
    SLIM_UNROLL
    for (int v = 0; v < kVectors; ++v)
      store_vector<kVectors>(out + p * out_pitch, v, lanes, sums[p * kVectors + v]);
  }
}

// From the floats that lie `channel` past each of `windows`, to inner channels from `place` on.
template <int kVectors>
__attribute__((noinline)) void filter_block(const SeparableArgs& a, const float* const* windows,
                                            int64_t channel, int64_t place, float* inner,
                                            int lanes) {
  const int64_t taps = a.taps();
  sum_block<kWindowBlock, kVectors>(
      a.zeros, a.depthwise + place, a.inner_channels, taps, inner + place, a.inner_pitch(),
      kWindowBlock, lanes, [=](int p, int64_t tap, int v) SLIM_INLINED {
        return load_vector<kVectors>(windows[p * taps + tap] + channel, v, lanes);
      });
}

// The same sums in the same order, for a block whose windows are kWidth wide and a column apart.
// Each value is then loaded once for all the windows that hold it.
template <int kWidth, int kVectors>
__attribute__((noinline)) void slide_block(const SeparableArgs& a, const float* const* windows,
                                           int64_t channel, int64_t place, float* inner,
                                           int lanes) {
  constexpr int kTogether = lesser(kVectors, kWideVectors / 2);
  const int64_t taps = a.taps(), pitch = a.inner_channels;
  SLIM_UNROLL
  for (int first = 0; first < kVectors; first += kTogether) {
    F sums[kWindowBlock][kTogether] = {};
    for (int64_t tap = 0; tap < taps; tap += kWidth) {
      F weights[kWidth][kTogether];
      SLIM_UNROLL
      for (int i = 0; i < kWidth * kTogether; ++i)
        weights[i / kTogether][i % kTogether] = load_vector<kVectors>(
            a.depthwise + place + (tap + i / kTogether) * pitch, first + i % kTogether, lanes);
      SLIM_UNROLL
      for (int column = 0; column < kWindowBlock + kWidth - 1; ++column) {
        const int owner = lesser(column, kWindowBlock - 1);
        const float* from = windows[owner * taps + tap + column - owner] + channel;
        SLIM_UNROLL
        for (int v = 0; v < kTogether; ++v) {
          F x = load_vector<kVectors>(from, first + v, lanes);
          SLIM_UNROLL
          for (int p = 0; p < kWindowBlock; ++p)
            if (p <= column && column < p + kWidth)
              sums[p][v] = fused(x, weights[column - p][v], sums[p][v]);
        }
      }
    }
    SLIM_UNROLL
    for (int i = 0; i < kWindowBlock * kTogether; ++i)
      store_vector<kVectors>(inner + place + i / kTogether * a.inner_pitch(), first + i % kTogether,
                             lanes, sums[i / kTogether][i % kTogether]);
  }
}

template <int kVectors>
SLIM_LANE auto* filter_kernel(int64_t sliding_width) {
  return sliding_width == 3   ? slide_block<3, kVectors>
         : sliding_width == 5 ? slide_block<5, kVectors>
         : sliding_width == 7 ? slide_block<7, kVectors>
                              : filter_block<kVectors>;
}

template <int kPixels, int kVectors>
__attribute__((noinline)) void mix_block(const SeparableArgs& a, const float* inner,
                                         int64_t channel, float* out, int pixels, int lanes) {
  const int64_t panel = channel & -kPanel, pitch = a.inner_pitch();
  sum_block<kPixels, kVectors>(
      a.bias + channel, a.pointwise + panel * a.inner_channels + (channel - panel),
      lesser(kPanel, a.out_channels - panel), a.inner_channels, out + channel, a.out_channels,
      pixels, lanes,
      [=](int p, int64_t k, int) SLIM_INLINED { return splat(inner[p * pitch + k]); });
}

inline void separable(const SeparableArgs& a, const SeparableWork& work) {
  const int64_t pitch = a.inner_pitch();
  WindowWalk walk(a, work);
  const int64_t all_values = (work.end - work.begin) * (work.end_channel - work.first_channel);
  Stream input(work.reads, all_values), output(work.writes, all_values);
  for (int64_t first = work.begin; first < work.end; first += work.tile) {
    const int64_t count = lesser(work.tile, work.end - first);
    for (int64_t p = 0; p < count; p += kWindowBlock) {
      const int64_t width = walk.slides(count - p) ? a.x.kernel : 0;
      const int64_t shift = walk.next_block(count - p);
      float* const inner = work.inner + p * pitch;
      for (int64_t copy = 0; copy < a.inner_channels; copy += a.in_channels)
        each_block(0, a.in_channels, [&](auto vectors, int64_t c, int lanes) SLIM_INLINED {
          filter_kernel<vectors>(width)(a, work.windows, shift + c, copy + c, inner, lanes);
        });
    }
    float* const out = work.out + (first - work.begin) * a.out_channels;
    each_block(
        work.first_channel, work.end_channel, [&](auto vectors, int64_t c, int lanes) SLIM_INLINED {
          for (int64_t p = 0, pixels; p < count; p += pixels) {
            const bool is_short = vectors == kWideVectors && count - p <= 2 * kShortBlock;
            pixels = lesser<int64_t>(is_short ? kShortBlock : kWindowBlock, count - p);
            const int64_t values = pixels * ((vectors - 1) * kLanes + lanes);
            input.advance(values), output.advance(values);
            (is_short ? mix_block<kShortBlock, kWideVectors>
                      : mix_block<kWindowBlock, vectors>)(a, work.inner + p * pitch, c,
                                                          out + p * a.out_channels, pixels, lanes);
          }
        });
  }
}

}  // namespace slimtorch::SLIM_TARGET
