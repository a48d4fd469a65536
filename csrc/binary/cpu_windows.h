// Dense and grouped convolution on the CPU. For a tile of pixels and one group at a time, the bits
// of each window are joined in the order of a filter's, and counted as in a pointwise convolution.
// A tap in the padding is counted as +1, and then put right.
#pragma once

#include "binary/cpu_pointwise.h"

namespace slimtorch::SLIM_TARGET {

static_assert(cpu::kTilePixels == kBlockPixels);

// Joins bits [first, first + count) of each of a tile's taps. Writes a word past the last.
SLIM_LANE void join_windows(const uint32_t* const* taps, int64_t tap_count, int64_t first,
                            int64_t count, uint32_t* windows, int64_t pitch) {
  if (count % 32 == 0) {
    for (int64_t t = 0; t < tap_count; ++t, windows += count / 32)
      each_vector(0, count / 32, [&](int64_t w, auto lanes) SLIM_INLINED {
        each_pixel([&](int p) SLIM_INLINED {
          store(windows + p * pitch + w, load(taps[t * kBlockPixels + p] + first / 32 + w, lanes),
                lanes);
        });
      });
    return;
  }
  uint64_t pending[kBlockPixels] = {};
  uint32_t held = 0;
  for (int64_t t = 0; t < tap_count; ++t, taps += kBlockPixels) {
    for (uint64_t at = first, end = first + count, width; at < end; at += width) {
      width = lesser(32 - at % 32, end - at);
      const uint32_t mask = ~0u >> (32 - width), filled = (held + width) & 32;
      each_pixel([&](int p) SLIM_INLINED {
        pending[p] |= uint64_t{taps[p][at / 32] >> at % 32 & mask} << held;
        windows[p * pitch] = pending[p];
        pending[p] >>= filled;
      });
      windows += filled / 32, held = (held + width) % 32;
    }
  }
  each_pixel([&](int p) SLIM_INLINED { windows[p * pitch] = pending[p]; });
}

// What each tap in the padding adds to each channel's distance: 1 a value, less what was counted.
inline void find_corrections(const Stage& s, uint32_t* corrections) {
  const int64_t count = s.in_channels / s.groups, channels = s.out_channels;
  for (int64_t t = 0; t < s.taps(); ++t)
    each_vector(0, channels, [&](int64_t c, auto lanes) SLIM_INLINED {
      U negative{};
      for (uint64_t at = t * count, end = at + count, width; at < end; at += width) {
        width = lesser(32 - at % 32, end - at);
        const U word = load(s.weight + at / 32 * channels + c, lanes) >> uint32_t(at % 32);
        negative += total(tally(operand(word & ~0u >> (32 - width)), operand(U{})));
      }
      store(corrections + t * channels + c, uint32_t(count) - negative - negative, lanes);
    });
}

// Notes where the taps of a pixel's window lie. Returns whether one is in the padding.
SLIM_LANE bool find_taps(const StageArgs& a, int64_t image, int64_t row, int64_t column,
                         const uint32_t* zeros, const uint32_t** taps) {
  const int64_t words = words_of(a.in_channels);
  bool is_padded = false;
  for (int64_t i = 0, y = row * a.y.stride - a.y.before; i < a.y.kernel; ++i, y += a.y.dilation) {
    const uint64_t width = uint64_t(y) < uint64_t(a.y.in) ? a.x.in : 0;
    for (int64_t j = 0, x = column * a.x.stride - a.x.before; j < a.x.kernel;
         ++j, x += a.x.dilation, taps += kBlockPixels) {
      is_padded |= uint64_t(x) >= width;
      *taps = uint64_t(x) < width ? a.in + ((image * a.y.in + y) * a.x.in + x) * words : zeros;
    }
  }
  return is_padded;
}

inline void windowed(const StageArgs& args, uint32_t* scratch, int64_t begin, int64_t end) {
  const StageArgs a = args;
  const int64_t pitch = cpu::distance_pitch(a), window_pitch = words_of(a.fan_in) + 1;
  const int64_t inputs = a.in_channels / a.groups, outputs = a.out_channels / a.groups;
  const auto taps = reinterpret_cast<const uint32_t**>(scratch + kBlockPixels * pitch);
  uint32_t* const windows = reinterpret_cast<uint32_t*>(taps + kBlockPixels * a.taps());
  uint32_t* const zeros = windows + kBlockPixels * window_pitch;
  std::memset(zeros, 0, 4 * words_of(a.in_channels));
  const uint32_t* in[kBlockPixels];
  each_pixel([&](int p) SLIM_INLINED { in[p] = windows + p * window_pitch; });

  int64_t column = begin % a.x.out, row = begin / a.x.out % a.y.out, image = begin / a.pixels();
  for (int64_t first = begin; first < end; first += kBlockPixels) {
    const int count = lesser<int64_t>(kBlockPixels, end - first);
    bool is_padded[kBlockPixels];
    for (int p = 0; p < kBlockPixels; ++p) {
      is_padded[p] = find_taps(a, image, row, column, zeros, taps + p);
      if (first + p + 1 >= end || ++column < a.x.out) continue;
      column = 0;
      if (++row == a.y.out) row = 0, ++image;
    }
    for (int64_t group = 0; group < a.groups; ++group) {
      join_windows(taps, a.taps(), group * inputs, inputs, windows, window_pitch);
      count_channels<kBlockPixels>(a, in, group * outputs, (group + 1) * outputs,
                                   [=](int p, int64_t c, int, U count) SLIM_INLINED {
                                     store(scratch + p * pitch + c, count + count);
                                   });
    }
    for (int p = 0; p < count; ++p) {
      uint32_t* const distances = scratch + p * pitch;
      for (int64_t t = 0; is_padded[p] && t < a.taps(); ++t) {
        if (taps[t * kBlockPixels + p] != zeros) continue;
        const uint32_t* correction = a.corrections + t * a.out_channels;
        each_vector(0, a.out_channels, [&](int64_t c, auto lanes) SLIM_INLINED {
          store(distances + c, load(distances + c) + load(correction + c, lanes));
        });
      }
    }
    finish(args, scratch, first, count);
  }
}

}  // namespace slimtorch::SLIM_TARGET
