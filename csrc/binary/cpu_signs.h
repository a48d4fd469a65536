// Floats to bits on the CPU, a channel to a lane, and the passes that only move values.
#pragma once

#include "binary/cpu_args.h"
#include "simd/bits.h"
#include "simd/partial.h"

namespace slimtorch::SLIM_TARGET {

template <class Lanes>
SLIM_LANE F term(const float* p, int64_t channel, Lanes lanes, float otherwise) {
  return p ? as_float(load(reinterpret_cast<const uint32_t*>(p + channel), lanes))
           : splat(otherwise);
}

// Writes a vector's bits into a pixel's words. Vectors must come in order, after `clear_tails`.
SLIM_LANE void put_bits(uint32_t* words, uint64_t channel, uint32_t bits, int lanes) {
  uint8_t* p = reinterpret_cast<uint8_t*>(words) + channel / 8;
  const uint16_t kept = bits & ((1u << lanes) - 1);
  if constexpr (kLanes >= 8)
    std::memcpy(p, &kept, kLanes / 8);
  else
    *p = channel % 8 ? *p | kept << 4 : kept;
}

SLIM_LANE void clear_tails(uint32_t* bits, int64_t channels, int64_t begin, int64_t end) {
  if (!bits || channels % 32 == 0) return;
  for (int64_t pixel = begin; pixel < end; ++pixel) bits[(pixel + 1) * words_of(channels) - 1] = 0;
}

template <class T>
void pack_signs(const PackSignsArgs& args, int64_t begin, int64_t end) {
  const PackSignsArgs a = args;
  const int64_t words = words_of(a.channels);
  clear_tails(a.signs, a.channels, begin, end);
  clear_tails(a.window, a.channels, begin, end);
  for (int64_t pixel = begin; pixel < end; ++pixel) {
    const auto* x = static_cast<const typename T::Bits*>(a.x) + pixel * a.channels;
    each_vector(0, a.channels, [&](int64_t c, auto lanes) SLIM_INLINED {
      fetch_ahead(x + c);
      const F value = widen(T{}, load(x + c, lanes)), threshold = term(a.threshold, c, lanes, 0);
      put_bits(a.signs + pixel * words, c, below(value, threshold), lanes);
      if (!a.window) return;
      const Mask inside = absolute(value - threshold) <= term(a.width, c, lanes, 1);
      put_bits(a.window + pixel * words, c, ballot(inside), lanes);
    });
  }
}

template <class Bits>
void unpack_signs(const cpu::UnpackSignsArgs& args, int64_t begin, int64_t end) {
  const cpu::UnpackSignsArgs a = args;
  const U off = splat(a.off), on = splat(a.on), lane_bit = splat(1u) << lane_index();
  const auto* passed = static_cast<const Bits*>(a.passed);
  for (int64_t pixel = begin; pixel < end; ++pixel) {
    const uint32_t* words = a.bits + pixel * words_of(a.channels);
    each_vector(0, a.channels, [&](uint64_t c, auto lanes) SLIM_INLINED {
      const int64_t at = pixel * a.channels + c;
      const U set = passed ? load(passed + at, lanes) : on;
      const Mask is_set = overlap(lane_bit, splat(words[c / 32] >> c % 32));
      store(static_cast<Bits*>(a.out) + at, is_set ? set : off, lanes);
    });
  }
}

// With masks, for a matrix that has a side shorter than a vector.
template <class Bits>
void transpose_narrow(const Bits* in, int64_t in_pitch, Bits* out, int64_t out_pitch, int64_t rows,
                      int64_t columns) {
  for (int64_t j = 0; j < columns; j += kLanes) {
    for (int64_t i = 0; i < rows; i += kLanes) {
      const int height = lesser<int64_t>(kLanes, rows - i);
      const int width = lesser<int64_t>(kLanes, columns - j);
      U block[kLanes];
      SLIM_UNROLL
      for (int l = 0; l < kLanes; ++l)
        block[l] = l < height ? load(in + (i + l) * in_pitch + j, width) : U{};
      transpose(block);
      SLIM_UNROLL
      for (int l = 0; l < kLanes; ++l)
        if (l < width) store(out + (j + l) * out_pitch + i, block[l], height);
    }
  }
}

// out[j][i] = in[i][j], for a matrix of `rows` by `columns`.
template <class Bits>
void transpose_matrix(const Bits* in, int64_t in_pitch, Bits* out, int64_t out_pitch, int64_t rows,
                      int64_t columns) {
  // The last vector of a long enough side overlaps the one before it.
  const auto start = [](int64_t at, int64_t size) { return lesser(at, size - kLanes); };
  if (rows < kLanes || columns < kLanes) {
    if (kLanes == 16 && lesser(rows, columns) > 3)
      return transpose_narrow(in, in_pitch, out, out_pitch, rows, columns);
    for (int64_t j = 0; j < columns; ++j)
      for (int64_t i = 0; i < rows; ++i) out[j * out_pitch + i] = in[i * in_pitch + j];
    return;
  }
  for (int64_t column = 0; column < columns; column += kLanes) {
    for (int64_t row = 0; row < rows; row += kLanes) {
      const int64_t i = start(row, rows), j = start(column, columns);
      U block[kLanes];
      SLIM_UNROLL
      for (int l = 0; l < kLanes; ++l) block[l] = load(in + (i + l) * in_pitch + j);
      transpose(block);
      SLIM_UNROLL
      for (int l = 0; l < kLanes; ++l) store(out + (j + l) * out_pitch + i, block[l]);
    }
  }
}

template <class Bits>
void transpose_pixels(const cpu::TransposeArgs& a, int64_t begin, int64_t end) {
  const auto* in = static_cast<const Bits*>(a.in);
  auto* out = static_cast<Bits*>(a.out);
  for (int64_t count; begin < end; begin += count) {
    const int64_t place = begin % a.pixels, planar = (begin - place) * a.channels + place;
    count = lesser(end - begin, a.pixels - place);
    if (a.to_planar)
      transpose_matrix(in + begin * a.channels, a.channels, out + planar, a.pixels, count,
                       a.channels);
    else
      transpose_matrix(in + planar, a.pixels, out + begin * a.channels, a.channels, a.channels,
                       count);
  }
}

inline void repeat_bits(const cpu::RepeatArgs& a, int64_t begin, int64_t end) {
  const int64_t in_words = words_of(a.in_channels), out_words = words_of(a.out_channels);
  const uint32_t multiplier = a.out_channels / a.in_channels;
  clear_tails(a.out, a.out_channels, begin, end);
  // The sources of an aligned vector lie in one word.
  each_vector(0, a.out_channels, [&](int64_t c, int lanes) {
    const U bit = splat(1u) << ((lane_index() + uint32_t(c)) / multiplier & 31u);
    const uint32_t* in = a.in + c / multiplier / 32;
    for (int64_t pixel = begin; pixel < end; ++pixel)
      put_bits(a.out + pixel * out_words, c, ballot(overlap(splat(in[pixel * in_words]), bit)),
               lanes);
  });
}

}  // namespace slimtorch::SLIM_TARGET
