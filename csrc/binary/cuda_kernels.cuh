// Pointwise binary convolution on tensor cores, with the stage's terms or cuts applied in
// registers.
//
// A warp owns one word of output channels and walks over tiles of 16 or 32 pixels, 256 input
// channels a step. Operands go straight from the L1 cache to their fragments: the order of the
// inputs is free, so a lane loads neighbouring words. The columns are dealt so that a lane loads
// the weights of four neighbouring channels, and ends with eight: 16 bytes of a 16-bit row, or one
// byte of bits.
#pragma once

#include "simd/warp.cuh"

#include "binary/args.h"

namespace slimtorch::cuda {

constexpr int kPointwiseWarps = 8, kPointwiseThreads = kPointwiseWarps * kLanes;
constexpr int kLaneChannels = 8, kStepWords = 8;

// A lane's pixels, which lie 8 apart: as many as keep 64 bytes of the shortcut in flight.
template <class T, bool kAligned>
constexpr int kLaneRows = kAligned && sizeof(typename T::Bits) < 4 ? 4 : 2;

struct PointwiseGrid {
  int64_t pixels;
  Divisor words;  // of an output pixel
  int tiles;      // of a warp
};

// Whether each of a lane's accesses is aligned, and lies wholly inside or outside its row.
inline bool is_aligned(const StageArgs& a) {
  const void* pointers[] = {a.in, a.weight, a.shortcut, a.out, a.shift, a.threshold};
  for (const void* p : pointers)
    if (!is_aligned(p, 16)) return false;
  return words_of(a.in_channels) % 2 == 0 && a.out_channels % kLaneChannels == 0 &&
         (!a.shortcut || a.in_channels % kLaneChannels == 0);
}

// kCount neighbouring values of a row, from place `at` of its `length`. They stay packed in words,
// so that a load is not waited for before its first use.
template <class Bits, int kCount, bool kAligned>
struct Values {
  static constexpr int kPerWord = 4 / sizeof(Bits), kWords = kCount / kPerWord;
  static constexpr int kPiece = lesser(kWords, 4);
  using Part = Piece<uint32_t, kPiece>;
  Part parts[kWords / kPiece];

  SLIM_LANE uint32_t operator[](int i) const {
    return Bits(parts[i / kPerWord / kPiece].values[i / kPerWord % kPiece] >> i % kPerWord * 16);
  }

  // Values must be set in order.
  SLIM_LANE void set(int i, uint32_t value) {
    uint32_t& word = parts[i / kPerWord / kPiece].values[i / kPerWord % kPiece];
    word = i % kPerWord ? word | value << 16 : value;
  }

  // Past the row's end lies 0, or its start again if it `wraps`.
  SLIM_LANE void load(const Bits* row, uint32_t at, uint32_t length, bool wraps = false) {
    if constexpr (kAligned) {
      SLIM_UNROLL
      for (int i = 0; i < kWords / kPiece; ++i) {
        parts[i] = {};
        if (at < length) parts[i] = reinterpret_cast<const Part*>(row + at)[i];
      }
    } else {
      SLIM_UNROLL
      for (int i = 0; i < kCount; ++i) {
        set(i, at < length ? row[at] : 0);
        at = wraps && at + 1 == length ? 0 : at + 1;
      }
    }
  }

  SLIM_LANE void store(Bits* row, uint32_t at, uint32_t length) const {
    if constexpr (kAligned) {
      SLIM_UNROLL
      for (int i = 0; i < kWords / 4; ++i) {
        const uint32_t* w = parts[i].values;  // nvcc splits a plain store into words
        if (at < length)
          __stwb(reinterpret_cast<uint4*>(row + at) + i, uint4{w[0], w[1], w[2], w[3]});
      }
    } else {
      SLIM_UNROLL
      for (int i = 0; i < kCount; ++i)
        if (at + i < length) row[at + i] = (*this)[i];
    }
  }
};

// The distances of a lane's kRows pixels and 8 channels.
template <int kRows, bool kAligned>
struct Distances {
  Values<uint32_t, 2, kAligned> x[kRows];  // the lane's two words of this step
  Values<uint32_t, 4, kAligned> w[2];
  int sums[kRows / 2][4][4] = {};  // by pair of rows, block of columns, and place in the fragment

  SLIM_LANE void step() {
    if (has_bit_mma()) {
      // Hopper's AND runs four times as fast as its XOR.
      const auto ones = [](uint32_t bits) { return bits; };
      const auto zeros = [](uint32_t bits) { return ~bits; };
      multiply<mma_and_popc>(ones, zeros);
      multiply<mma_and_popc>(zeros, ones);
    } else {
      SLIM_ROLLED
      for (int j = 0; j < 8; ++j) {
        // Bit j of each byte, as that byte's +1 or -1.
        const auto bytes = [j](uint32_t bits) {
          return (bits >> j & 0x01010101u) * 254 + 0x01010101u;
        };
        multiply<mma_int8>(bytes, bytes);
      }
    }
  }

  SLIM_LANE int at(int row, int channel, uint32_t steps) const {
    const int sum = sums[row / 2][channel % 4][row % 2 * 2 + channel / 4];
    return has_bit_mma() ? 2 * sum : int(steps * 32 * kStepWords) - sum;
  }

  template <auto mma, class Left, class Right>
  SLIM_LANE void multiply(Left left, Right right) {
    SLIM_UNROLL
    for (int m = 0; m < kRows / 2; ++m) {
      const uint32_t a[] = {left(x[2 * m][0]), left(x[2 * m + 1][0]), left(x[2 * m][1]),
                            left(x[2 * m + 1][1])};
      SLIM_UNROLL
      for (int n = 0; n < 4; ++n) mma(sums[m][n], a, {right(w[0][n]), right(w[1][n])});
    }
  }
};

// Applies a stage's terms to a lane's channels. A pixel is `first + place`.
template <class T, bool kAligned>
struct Finisher {
  using Bits = typename T::Bits;
  using Row = Values<Bits, kLaneChannels, kAligned>;
  using Term = float[kLaneChannels];
  const StageArgs& a;
  const uint32_t in_channels, channels, channel, source;  // the last, in the shortcut
  Term shift, scale, slope, threshold;
  Row shortcuts[kLaneRows<T, kAligned>];

  SLIM_LANE Finisher(const StageArgs& args, uint32_t own)
      : a(args),
        in_channels(a.in_channels),
        channels(a.out_channels),
        channel(own),
        source(own % in_channels) {}

  // Comes after the products, which need the registers until then.
  SLIM_LANE void load_terms() {
    load(shift, a.shift, 0), load(scale, a.scale, 1), load(slope, a.slope, 1);
    load(threshold, a.threshold, 0);
  }

  SLIM_LANE void load(Term& term, const float* row, float otherwise) {
    Values<uint32_t, kLaneChannels, kAligned> bits{};
    if (row) bits.load(reinterpret_cast<const uint32_t*>(row), channel, channels);
    SLIM_UNROLL
    for (int i = 0; i < kLaneChannels; ++i) term[i] = row ? as_float(bits[i]) : otherwise;
  }

  SLIM_LANE const Bits* shortcut_of(int64_t first, uint32_t place) const {
    return static_cast<const Bits*>(a.shortcut) + first * in_channels + place * in_channels;
  }

  // Starts a row's load, so that it is in flight during the products.
  SLIM_LANE void begin(int row, int64_t first, uint32_t place) {
    shortcuts[row] = {};
    if (a.shortcut)
      shortcuts[row].load(shortcut_of(first, place), source, in_channels, in_channels < channels);
  }

  // Stores a row's floats and returns its bits.
  SLIM_LANE uint32_t end(int row, int64_t first, uint32_t place,
                         const int (&distances)[kLaneChannels]) {
    if (a.shortcut && in_channels > channels) fold(shortcuts[row], shortcut_of(first, place));
    Row out;
    uint32_t bits = 0;
    SLIM_UNROLL
    for (int i = 0; i < kLaneChannels; ++i) {
      const float value = to_float(in_channels - distances[i]) * scale[i] + shift[i] +
                          widen(T{}, shortcuts[row][i]);
      const uint32_t rounded = narrow(T{}, value < 0 ? value * slope[i] : value);
      out.set(i, rounded);
      if (widen(T{}, rounded) < threshold[i]) bits |= 1 << i;
    }
    if (a.out)
      out.store(static_cast<Bits*>(a.out) + first * channels + place * channels, channel, channels);
    return bits;
  }

  // Averages into `row` the shortcut's other channels.
  SLIM_LANE void fold(Row& row, const Bits* shortcut) const {
    float sums[kLaneChannels];
    SLIM_UNROLL
    for (int i = 0; i < kLaneChannels; ++i) sums[i] = widen(T{}, row[i]);
    SLIM_ROLLED
    for (uint32_t from = channel + channels; from < in_channels; from += channels) {
      row.load(shortcut, from, in_channels);
      SLIM_UNROLL
      for (int i = 0; i < kLaneChannels; ++i) sums[i] += widen(T{}, row[i]);
    }
    SLIM_UNROLL
    for (int i = 0; i < kLaneChannels; ++i) row.set(i, narrow(T{}, sums[i] * a.share));
  }
};

// Applies a stage's cuts.
template <bool kAligned>
struct Finisher<Bool, kAligned> {
  int limits[kLaneChannels] = {};
  uint32_t flips;

  SLIM_LANE Finisher(const StageArgs& a, uint32_t channel) {
    const uint8_t* bytes = reinterpret_cast<const uint8_t*>(a.cuts) + channel / 8;
    const uint32_t pitch = 4 * words_of(a.out_channels);
    for (int b = a.planes - 1; b >= 0; --b) {
      const uint32_t plane = __ldg(bytes + b * pitch);
      SLIM_UNROLL
      for (int i = 0; i < kLaneChannels; ++i) limits[i] = 2 * limits[i] + (plane >> i & 1);
    }
    flips = __ldg(bytes + a.planes * pitch);
  }

  SLIM_LANE void begin(int, int64_t, uint32_t) {}
  SLIM_LANE void load_terms() {}

  SLIM_LANE uint32_t end(int, int64_t, uint32_t, const int (&distances)[kLaneChannels]) const {
    uint32_t bits = 0;
    SLIM_UNROLL
    for (int i = kLaneChannels - 1; i >= 0; --i)
      bits = __funnelshift_r(distances[i] - limits[i], bits, 31);  // shifts the sign in
    return bits ^ flips;
  }
};

// T is the type of the floats, or Bool for a stage with cuts. The stride is 1.
template <class T, bool kAligned>
__global__ void __launch_bounds__(kPointwiseThreads, 2)
    pointwise_kernel(const __grid_constant__ StageArgs a, const PointwiseGrid grid) {
  constexpr int kRows = kLaneRows<T, kAligned>, kPixels = 8 * kRows;
  const Division warp =
      grid.words.divide(int64_t{blockIdx.x} * kPointwiseWarps + threadIdx.x / kLanes);
  const uint32_t group = lane_index() / 4, part = lane_index() % 4;
  const uint32_t channels = a.out_channels, word = warp.remainder, words = grid.words.value;
  const uint32_t channel = 32 * word + kLaneChannels * part;
  const uint32_t kept = channel < channels ? (1u << lesser(channels - channel, 8u)) - 1 : 0;
  const uint32_t in_words = words_of(a.in_channels), steps = (in_words - 1) / kStepWords + 1;
  Finisher<T, kAligned> finisher(a, channel);

  int64_t first = warp.quotient * grid.tiles * kPixels;
  const int64_t stop = lesser(first + grid.tiles * kPixels, grid.pixels);
  SLIM_ROLLED
  for (; first < stop; first += kPixels) {
    const uint32_t last = lesser<int64_t>(stop - first, kPixels) - 1;
    SLIM_UNROLL
    for (int row = 0; row < kRows; ++row) finisher.begin(row, first, lesser(group + 8 * row, last));
    Distances<kRows, kAligned> distances;
    const uint32_t *in = a.in + first * in_words, *weight = a.weight + 2 * part * int64_t{channels};
    SLIM_ROLLED
    for (uint32_t k = 2 * part, step = 0; step < steps; ++step, k += kStepWords) {
      SLIM_UNROLL
      for (int row = 0; row < kRows; ++row)
        distances.x[row].load(in + lesser(group + 8 * row, last) * in_words, k, in_words);
      SLIM_UNROLL
      for (int i = 0; i < 2; ++i)
        distances.w[i].load(weight + i * channels, 32 * word + 4 * group,
                            k + i < in_words ? channels : 0);
      weight += kStepWords * channels;
      distances.step();
    }
    finisher.load_terms();
    uint8_t* bits = a.bits ? reinterpret_cast<uint8_t*>(a.bits + first * words + word) : nullptr;
    SLIM_UNROLL
    for (int row = 0; row < kRows; ++row) {
      const uint32_t place = group + 8 * row;
      if (place > last) break;
      int found[kLaneChannels];
      SLIM_UNROLL
      for (int i = 0; i < kLaneChannels; ++i) found[i] = distances.at(row, i, steps);
      const uint32_t byte = finisher.end(row, first, place, found) & kept;
      if (bits) bits[4 * place * words + part] = byte;
    }
  }
}

}  // namespace slimtorch::cuda
