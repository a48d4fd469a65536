// From distances to a stage's results on the CPU, a channel to a lane:
// prelu((fan_in - distance) * scale + shift + shortcut), as floats, as signs or as both.
#pragma once

#include "binary/cpu_signs.h"

namespace slimtorch::SLIM_TARGET {

// Turns bit planes, `pitch` words apart, into a number for each channel.
SLIM_LANE void join_planes(const uint32_t* planes, int64_t pitch, int count, int64_t channels,
                           uint32_t* numbers) {
  for (int64_t c = 0; c < channels; c += sizeof(Bytes)) {
    for (int low = 0; low < count; low += 8) {
      Bytes bytes{};
      SLIM_UNROLL
      for (int b = low; b < lesser(low + 8, count); ++b)
        bytes = add_where(bytes, reinterpret_cast<const uint8_t*>(planes + b * pitch) + c / 8,
                          1 << (b - low));
      SLIM_UNROLL
      for (int i = 0; i < 4 * kLanes; i += kLanes) {
        const U part = load(reinterpret_cast<const uint8_t*>(&bytes) + i) << low;
        store(numbers + c + i, low ? part | load(numbers + c + i) : part);
      }
    }
  }
}

// Writes to `out` a shortcut that changes the shape: the mean over each cell of the stride, and
// over the channels that are equal modulo the output's, repeated to fill the output's channels.
template <class T>
void resample_shortcut(const StageArgs& a, int64_t first, int count) {
  using Bits = typename T::Bits;
  const int64_t channels = lesser(a.in_channels, a.out_channels);
  const int64_t cell = a.y.stride * a.x.stride;
  for (int64_t pixel = first; pixel < first + count; ++pixel) {
    const int64_t row = pixel / a.x.out;
    const int64_t top = row % a.y.out * a.y.stride + a.y.centre();
    const int64_t left = pixel % a.x.out * a.x.stride + a.x.centre();
    const int64_t bottom = lesser(top + a.y.stride, a.y.in);
    const int64_t right = lesser(left + a.x.stride, a.x.in);
    const Bits* image =
        static_cast<const Bits*>(a.shortcut) + row / a.y.out * a.y.in * a.x.in * a.in_channels;
    Bits* out = static_cast<Bits*>(a.out) + pixel * a.out_channels;
    each_vector(0, channels, [&](int64_t c, auto lanes) SLIM_INLINED {
      F means{};
      for (int64_t from = c; from < a.in_channels; from += channels) {
        const int64_t rest = a.in_channels - from;
        F sum{};
        for (int64_t y = top > 0 ? top : 0; y < bottom; ++y)
          for (int64_t x = left > 0 ? left : 0; x < right; ++x) {
            const Bits* p = image + (y * a.x.in + x) * a.in_channels + from;
            sum += widen(T{}, rest < lanes ? load(p, int(rest)) : load(p, lanes));
          }
        means += cell > 1 ? sum / float(cell) : sum;
      }
      store(out + c, narrow(T{}, means * a.share), lanes);
    });
    for (int64_t c = channels; c < a.out_channels; c *= 2)
      std::memcpy(out + c, out, lesser(c, a.out_channels - c) * sizeof(Bits));
  }
}

template <class Body>
SLIM_LANE void each_pixel(Body body) {
  SLIM_UNROLL
  for (int p = 0; p < cpu::kTilePixels; ++p) body(p);
}

// Finishes pixels [first, first + count), whose distances are rows of `distances`. A short tile
// repeats its last pixel.
template <class T>
void finish(const StageArgs& args, const uint32_t* distances, int64_t first, int count) {
  using Bits = typename T::Bits;
  const int64_t channels = args.out_channels;
  const bool resampled = args.has_shortcut && !args.shortcut_is_identity();
  if (resampled) resample_shortcut<T>(args, first, count);
  clear_tails(args.bits, channels, first, first + count);
  const auto* shortcut = static_cast<const Bits*>(resampled ? args.out : args.shortcut);
  auto* const out = static_cast<Bits*>(args.out);
  uint32_t* const bits = args.bits;
  const float *scale = args.scale, *shift = args.shift, *slope = args.slope;
  const float* threshold = args.threshold;
  const U fan_in = splat(uint32_t(args.fan_in));
  const bool is_inner = args.is_inner;
  int64_t rows[cpu::kTilePixels], places[cpu::kTilePixels], words[cpu::kTilePixels];
  each_pixel([&](int p) SLIM_INLINED {
    const int pixel = lesser(p, count - 1);
    rows[p] = pixel * cpu::distance_pitch(args);
    places[p] = (first + pixel) * channels, words[p] = (first + pixel) * words_of(channels);
  });

  each_vector(0, channels, [&](int64_t c, auto lanes) SLIM_INLINED {
    const F factor = term(scale, c, lanes, 1), added = term(shift, c, lanes, 0);
    F v[cpu::kTilePixels];
    each_pixel([&](int p) SLIM_INLINED {
      v[p] = to_float(fan_in - load(distances + rows[p] + c)) * factor + added;
    });
    if (shortcut)
      each_pixel([&](int p)
                     SLIM_INLINED { v[p] += widen(T{}, load(shortcut + places[p] + c, lanes)); });
    if (slope) {
      const F negative = term(slope, c, lanes, 1);
      each_pixel([&](int p) SLIM_INLINED { v[p] = v[p] < 0.0f ? v[p] * negative : v[p]; });
    }
    if (out)
      each_pixel([&](int p) SLIM_INLINED {
        fetch_ahead(out + places[p] + c);
        store(out + places[p] + c, narrow(T{}, v[p]), lanes);
      });
    if (!bits) return;
    if (!is_inner) each_pixel([&](int p) SLIM_INLINED { v[p] = widen(T{}, narrow(T{}, v[p])); });
    const F centre = term(threshold, c, lanes, 0);
    each_pixel([&](int p)
                   SLIM_INLINED { put_bits(bits + words[p], c, below(v[p], centre), lanes); });
  });
}

inline void finish(const StageArgs& a, const uint32_t* distances, int64_t first, int count) {
  with_float(a.dtype, [&](auto t) { finish<decltype(t)>(a, distances, first, count); });
}

}  // namespace slimtorch::SLIM_TARGET
