// Pointwise binary convolution on tensor cores, with the stage's terms or cuts applied in registers.
//
// A warp owns one word of output channels and walks over tiles of 32 pixels, 256 input channels a
// step. Operands go straight from the L1 cache to their fragments: the order of the inputs is free,
// so a lane loads neighbouring words. The columns are dealt so that a lane loads the weights of
// four neighbouring channels, and ends with eight: 16 bytes of a 16-bit row, or one byte of bits.
#pragma once

#include "simd/warp.cuh"

#include "binary/args.h"

namespace slimtorch::cuda {

constexpr int kPointwiseWarps = 8, kPointwiseThreads = kPointwiseWarps * kLanes;
constexpr int kWarpPixels = 32, kLaneRows = 4, kLaneChannels = 8, kStepWords = 8;

struct PointwiseGrid {
  int64_t pixels;
  Divisor words;  // of an output pixel
  int tiles;      // of a warp
};

// kCount values that move in 16-byte pieces where they can.
template <class Bits, int kCount>
struct Values {
  static constexpr int kPiece = lesser(kCount, kWidestPiece<Bits>);
  using Part = Piece<Bits, kPiece>;
  Part parts[kCount / kPiece];

  SLIM_LANE Bits& operator[](int i) { return parts[i / kPiece].values[i % kPiece]; }

  // From place `at` of a row of `length`. Past its end lies 0, or its start again if it `wraps`.
  SLIM_LANE void load(const Bits* row, uint32_t at, uint32_t length, bool wraps = false) {
    if (at + kCount <= length && is_aligned(row + at, sizeof(Part))) {
      SLIM_UNROLL
      for (int i = 0; i < kCount / kPiece; ++i) parts[i] = reinterpret_cast<const Part*>(row + at)[i];
      return;
    }
    SLIM_UNROLL
    for (int i = 0; i < kCount; ++i) {
      (*this)[i] = at < length ? row[at] : 0;
      at = wraps && at + 1 == length ? 0 : at + 1;
    }
  }

  SLIM_LANE void store(Bits* row, uint32_t at, uint32_t length) {
    if (at + kCount <= length && is_aligned(row + at, sizeof(Part))) {
      SLIM_UNROLL
      for (int i = 0; i < kCount / kPiece; ++i) reinterpret_cast<Part*>(row + at)[i] = parts[i];
      return;
    }
    SLIM_UNROLL
    for (int i = 0; i < kCount; ++i)
      if (at + i < length) row[at + i] = (*this)[i];
  }
};

// Bit j of each byte, as that byte's +1 or -1.
SLIM_LANE uint32_t signed_bytes(uint32_t bits, int j) {
  return (bits >> j & 0x01010101u) * 0xfeu + 0x01010101u;
}

// The distances of a lane's 4 pixels and 8 channels.
struct Distances {
  int sums[2][4][4] = {};  // by pair of rows, column block, and place in the fragment

  // `x` and `w` hold the lane's two words of this step.
  SLIM_LANE void step(Values<uint32_t, 2> (&x)[kLaneRows], Values<uint32_t, 4> (&w)[2]) {
    if (has_bit_mma()) {
      // Hopper's AND runs four times as fast as its XOR.
      const auto ones = [](uint32_t v) { return v; };
      const auto zeros = [](uint32_t v) { return ~v; };
      multiply<mma_and_popc>(x, w, ones, zeros);
      multiply<mma_and_popc>(x, w, zeros, ones);
      return;
    }
    SLIM_ROLLED
    for (int j = 0; j < 8; ++j) {
      const auto bytes = [j](uint32_t v) { return signed_bytes(v, j); };
      multiply<mma_int8>(x, w, bytes, bytes);
    }
  }

  SLIM_LANE int at(int row, int channel, uint32_t steps) const {
    const int sum = sums[row / 2][channel % 4][row % 2 * 2 + channel / 4];
    return has_bit_mma() ? 2 * sum : int(steps * 32 * kStepWords) - sum;
  }

 private:
  template <auto mma, class Left, class Right>
  SLIM_LANE void multiply(Values<uint32_t, 2> (&x)[kLaneRows], Values<uint32_t, 4> (&w)[2],
                          Left left, Right right) {
    SLIM_UNROLL
    for (int m = 0; m < 2; ++m) {
      const uint32_t a[] = {left(x[2 * m][0]), left(x[2 * m + 1][0]), left(x[2 * m][1]),
                            left(x[2 * m + 1][1])};
      SLIM_UNROLL
      for (int n = 0; n < 4; ++n) mma(sums[m][n], a, {right(w[0][n]), right(w[1][n])});
    }
  }
};

// Applies a stage's terms to a lane's channels.
template <class T>
struct Finisher {
  using Row = Values<typename T::Bits, kLaneChannels>;
  const StageArgs& a;
  const uint32_t channel, source;  // of the shortcut
  float shift[kLaneChannels], scale[kLaneChannels], slope[kLaneChannels], threshold[kLaneChannels];
  Row shortcuts[kLaneRows];

  SLIM_LANE Finisher(const StageArgs& args, uint32_t first)
      : a(args), channel(first), source(first % uint32_t(args.in_channels)) {
    load(shift, a.shift, 0), load(scale, a.scale, 1), load(slope, a.slope, 1);
    load(threshold, a.threshold, 0);
  }

  SLIM_LANE void load(float (&to)[kLaneChannels], const float* from, float otherwise) {
    SLIM_UNROLL
    for (int i = 0; i < kLaneChannels; ++i)
      to[i] = from && channel + i < a.out_channels ? __ldg(from + channel + i) : otherwise;
  }

  SLIM_LANE const typename T::Bits* shortcut_of(int64_t pixel) const {
    return static_cast<const typename T::Bits*>(a.shortcut) + pixel * a.in_channels;
  }

  // Starts a row's load, so that it is in flight during the products.
  SLIM_LANE void begin(int row, int64_t pixel) {
    if (a.shortcut) shortcuts[row].load(shortcut_of(pixel), source, a.in_channels,
 a.in_channels < a.out_channels);
  }

  // Stores a row's floats and returns its bits.
  SLIM_LANE uint32_t end(int row, int64_t pixel, const int (&distances)[kLaneChannels]) {
    float added[kLaneChannels];
    SLIM_UNROLL
    for (int i = 0; i < kLaneChannels; ++i) added[i] = a.shortcut ? widen(T{}, shortcuts[row][i]) : 0;
    if (a.shortcut && a.in_channels > a.out_channels) fold(pixel, added);
    Row out;
    uint32_t bits = 0;
    SLIM_UNROLL
    for (int i = 0; i < kLaneChannels; ++i) {
      float value = to_float(int(a.fan_in) - distances[i]) * scale[i] + shift[i] + added[i];
      value = value < 0 ? value * slope[i] : value;
      out[i] = narrow(T{}, value);
      bits |= uint32_t((a.is_inner ? value : widen(T{}, out[i])) < threshold[i]) << i;
    }
    if (a.out)
      out.store(static_cast<typename T::Bits*>(a.out) + pixel * a.out_channels, channel,
                a.out_channels);
    return bits;
  }

  SLIM_LANE void fold(int64_t pixel, float (&sums)[kLaneChannels]) const {
    SLIM_ROLLED
    for (uint32_t from = channel + a.out_channels; from < a.in_channels; from += a.out_channels) {
      Row more;
      more.load(shortcut_of(pixel), from, a.in_channels);
      SLIM_UNROLL
      for (int i = 0; i < kLaneChannels; ++i) sums[i] += widen(T{}, more[i]);
    }
    SLIM_UNROLL
    for (int i = 0; i < kLaneChannels; ++i) sums[i] = widen(T{}, narrow(T{}, sums[i] * a.share));
  }
};

// Applies a stage's cuts.
template <>
struct Finisher<Bool> {
  int limits[kLaneChannels] = {};
  uint32_t flips;

  SLIM_LANE Finisher(const StageArgs& a, uint32_t channel) {
    const uint8_t* bytes = reinterpret_cast<const uint8_t*>(a.cuts) + channel / 8;
    const int64_t pitch = 4 * words_of(a.out_channels);
    for (int b = a.planes - 1; b >= 0; --b) {
      const uint32_t plane = __ldg(bytes + b * pitch);
      SLIM_UNROLL
      for (int i = 0; i < kLaneChannels; ++i) limits[i] = 2 * limits[i] + (plane >> i & 1);
    }
    flips = __ldg(bytes + a.planes * pitch);
  }

  SLIM_LANE void begin(int, int64_t) {}

  SLIM_LANE uint32_t end(int, int64_t, const int (&distances)[kLaneChannels]) const {
    uint32_t bits = 0;
    SLIM_UNROLL
    for (int i = kLaneChannels - 1; i >= 0; --i)
      bits = __funnelshift_r(distances[i] - limits[i], bits, 31);
    return bits ^ flips;
  }
};

// T is the type of the floats, or Bool for a stage with cuts.
template <class T>
__global__ void __launch_bounds__(kPointwiseThreads, 2)
    pointwise_kernel(const __grid_constant__ StageArgs a, const PointwiseGrid grid) {
  const Division place =
      grid.words.divide(int64_t{blockIdx.x} * kPointwiseWarps + threadIdx.x / kLanes);
  const uint32_t group = lane_index() / 4, part = lane_index() % 4;
  const uint32_t word = place.remainder, channel = 32 * word + kLaneChannels * part;
  const uint32_t in_words = words_of(a.in_channels), steps = ceil_div(in_words, kStepWords);
  const int64_t channels = lesser<int64_t>(a.out_channels - channel, kLaneChannels);
  const uint32_t kept = channels > 0 ? (1u << channels) - 1 : 0;
  Finisher<T> finisher(a, channel);

  int64_t first = place.quotient * grid.tiles * kWarpPixels;
  for (int tile = 0; tile < grid.tiles && first < grid.pixels; ++tile, first += kWarpPixels) {
    const uint32_t* in[kLaneRows];
    SLIM_UNROLL
    for (int row = 0; row < kLaneRows; ++row) {
      const int64_t pixel = lesser(first + group + 8 * row, grid.pixels - 1);
      in[row] = a.in + a.source_of(pixel) * in_words;
      finisher.begin(row, pixel);
    }
    Distances distances;
    SLIM_ROLLED
    for (uint32_t k = 2 * part, step = 0; step < steps; ++step, k += kStepWords) {
      Values<uint32_t, 2> x[kLaneRows];
      Values<uint32_t, 4> w[2];
      SLIM_UNROLL
      for (int row = 0; row < kLaneRows; ++row) x[row].load(in[row], k, in_words);
      SLIM_UNROLL
      for (int i = 0; i < 2; ++i)
        w[i].load(a.weight + lesser(k + i, in_words - 1) * a.out_channels, 32 * word + 4 * group,
                  k + i < in_words ? a.out_channels : 0);
      distances.step(x, w);
    }
    SLIM_UNROLL
    for (int row = 0; row < kLaneRows; ++row) {
      const int64_t pixel = first + group + 8 * row;
      if (pixel >= grid.pixels) break;
      int found[kLaneChannels];
      SLIM_UNROLL
      for (int i = 0; i < kLaneChannels; ++i) found[i] = distances.at(row, i, steps);
      const uint32_t bits = finisher.end(row, pixel, found) & kept;
      if (a.bits) reinterpret_cast<uint8_t*>(a.bits + pixel * grid.words.value + word)[part] = bits;
    }
  }
}

}  // namespace slimtorch::cuda
