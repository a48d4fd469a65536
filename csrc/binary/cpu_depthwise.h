// Depthwise convolution on the CPU, bit-sliced. A lane holds a word of 32 channels, and a vector
// runs along a row of pixels, so a tap is one shifted load. Full adders count the taps that
// disagree into bit planes, and a cut compares those planes with its own.
#pragma once

#include "binary/cpu_finish.h"

namespace slimtorch::SLIM_TARGET {

SLIM_LANE U majority(U a, U b, U c) { return (a & b) | (c & (a ^ b)); }

// The bits of the distances of a vector. Plane 0 tells whether an odd number of taps lay in the
// padding: every second one of those counts as a disagreement.
template <int kPlanes>
struct Distances {
  U planes[kPlanes] = {};

  // The disagreements at word `at` of an input row of `length` words.
  SLIM_LANE U tap(const uint32_t* row, int64_t at, int64_t length, const uint32_t* weight) {
    if (at >= 0 && at + kLanes <= length) return load(row + at) ^ load(weight);
    const int64_t first = at < 0 ? -at : 0, count = lesser<int64_t>(kLanes, length - at) - first;
    U words{}, outside = ~words;
    if (count > 0) {
      load_some(words, row + at + first, first, count);
      outside = (U)(lane_index() - uint32_t(first) >= uint32_t(count));
    }
    const U counted = ((words ^ load(weight)) & ~outside) | (planes[0] & outside);
    planes[0] ^= outside;
    return counted;
  }

  SLIM_LANE void add(U a, U b, U c) {
    const U ones = a ^ b ^ c, twos = majority(a, b, c), carried = planes[1] & ones;
    U carry = majority(planes[2], twos, carried);
    planes[1] ^= ones;
    planes[2] ^= twos ^ carried;
    SLIM_UNROLL
    for (int b = 3; b < kPlanes; ++b) {
      planes[b] ^= carry;
      carry &= ~planes[b];
    }
  }
};

// kSize is the side of a square kernel, or 0 for any kernel.
template <int kPlanes, int kSize>
void depthwise_rows(const StageArgs& args, uint32_t* scratch, int64_t begin, int64_t end) {
  const StageArgs a = args;
  const int planes = kSize ? kPlanes : a.planes;
  const int64_t height = kSize ? kSize : a.y.kernel, width = kSize ? kSize : a.x.kernel;
  const int64_t words = words_of(a.out_channels), pitch = words + cpu::kSlack;
  const int64_t in_length = a.x.in * words, length = cpu::row_words(a);
  const int64_t plane_pitch = length + cpu::kSlack, step = kLanes % words;
  uint32_t* const row_planes = scratch + cpu::kTilePixels * cpu::distance_pitch(a);

  for (int64_t row = begin; row < end; ++row) {
    const uint32_t* image = a.in + row / a.y.out * a.y.in * in_length;
    const int64_t top = row % a.y.out * a.y.stride - a.y.before;
    for (int64_t i = 0, phase = 0; i < length; i += kLanes) {
      Distances<kPlanes> distances;
      _Pragma("GCC unroll 3") for (int64_t ky = 0; ky < height; ++ky) {
        const int64_t y = top + ky * a.y.dilation;
        const bool inside = y >= 0 && y < a.y.in;
        const auto tap = [&](int64_t kx) SLIM_INLINED {
          return kx >= width ? U{}
                             : distances.tap(inside ? image + y * in_length : image,
                                             i + (kx * a.x.dilation - a.x.before) * words,
                                             inside ? in_length : 0,
                                             a.weight + (ky * width + kx) * pitch + phase);
        };
        for (int64_t kx = 0; kx < width; kx += 3) distances.add(tap(kx), tap(kx + 1), tap(kx + 2));
      }
      if (a.cuts) {
        U less{};
        SLIM_UNROLL
        for (int b = 0; b < kPlanes; ++b)
          if (b < planes)
            less = majority(~distances.planes[b], load(a.cuts + b * pitch + phase), less);
        const U bits = less ^ load(a.cuts + planes * pitch + phase);
        if (a.x.stride > 1)
          store(row_planes + i, bits);
        else if (i + kLanes <= length)
          store(a.bits + row * length + i, bits);
        else
          store(a.bits + row * length + i, bits, int(length - i));
      } else {
        SLIM_UNROLL
        for (int b = 0; b < kPlanes; ++b)
          if (b < planes) store(row_planes + b * plane_pitch + i, distances.planes[b]);
      }
      phase += phase + step < words ? step : step - words;
    }

    const int64_t first = row * a.x.out, spacing = a.x.stride * words;
    if (!a.cuts) {
      for (int64_t x = 0; x < a.x.out; x += cpu::kTilePixels) {
        const int count = lesser<int64_t>(cpu::kTilePixels, a.x.out - x);
        for (int p = 0; p < count; ++p)
          join_planes(row_planes + (x + p) * spacing, plane_pitch, planes, a.out_channels,
                      scratch + p * cpu::distance_pitch(a));
        finish(args, scratch, first + x, count);
      }
    } else if (a.x.stride > 1) {
      for (int64_t x = 0; x < a.x.out; ++x)
        each_vector(0, words, [&](int64_t w, auto lanes) SLIM_INLINED {
          store(a.bits + (first + x) * words + w, load(row_planes + x * spacing + w), lanes);
        });
    }
  }
}

inline void depthwise(const StageArgs& a, uint32_t* scratch, int64_t begin, int64_t end) {
  const auto rows = a.y.kernel == 3 && a.x.kernel == 3 ? depthwise_rows<5, 3>
                    : a.planes <= 7                    ? depthwise_rows<7, 0>
                                                       : depthwise_rows<kMaxPlanes, 0>;
  rows(a, scratch, begin, end);
}

}  // namespace slimtorch::SLIM_TARGET
