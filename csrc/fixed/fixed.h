// The fixed-rate codec, over lanes. A group's distances from its mean get random signs and a
// Hadamard transform, which leaves them close to normal whatever they were. One fixed quantiser
// then fits every group, and one scale a group makes the result unbiased. Sizes do not depend on
// the data, so a lane's words have fixed places and no lane needs anything of another.
#pragma once

#include "derive/derive.h"
#include "fixed/args.h"

namespace slimtorch::SLIM_TARGET {

constexpr int kQuarter = kMaxGroup / 4;

// The best step of a uniform quantiser for a normal variable.
SLIM_INLINE constexpr float normal_step(int width) {
  return width <= 1   ? 1.596f
         : width == 2 ? 0.996f
         : width == 3 ? 0.586f
         : width == 4 ? 0.335f
         : width == 5 ? 0.188f
         : width == 6 ? 0.104f
         : width == 7 ? 0.057f
                      : 0.031f;
}

// The codes of one quarter of a group's coefficients. At width 0 they are all level 0.
struct Quantiser {
  uint32_t width;
  float step, top;

  SLIM_LANE Quantiser(int rate, int quarter)
      : width((rate + 3 - quarter) / 4), step(normal_step(width)), top((1 << width) - 1) {}

  SLIM_LANE F level(U code) const { return (to_float(code) - top * 0.5f) * step; }
};

// The order of the codes: a quarter is two columns of the 8 x 8 coefficients.
SLIM_INLINE constexpr int coefficient(int place) { return place % 8 * 8 + place / 8; }

// Three rounds of butterflies over 8 values `kStride` apart.
template <int kStride>
SLIM_LANE void hadamard(F* v) {
  SLIM_UNROLL
  for (int span = 1; span < 8; span *= 2) {
    SLIM_UNROLL
    for (int i = 0; i < 8; ++i) {
      if (i & span) continue;
      const F a = v[i * kStride], b = v[(i + span) * kStride];
      v[i * kStride] = a + b;
      v[(i + span) * kStride] = a - b;
    }
  }
}

// x, with the other sign where bit k of `bits` is set.
SLIM_LANE F flip(F x, U bits, int k) {
  return as_float(as_uint(x) ^ (bits << (31 - k) & 0x80000000u));
}

// What both directions know of a vector of groups before they read any value.
struct Rotation {
  Presence live, mirrored, signs;
  F pivot;
  U random;

  SLIM_LANE Rotation(const FixedCodec& codec, const Position& position, bool gated, Presence open) {
    const uint64_t seed = codec.seed + (codec.counter ? *codec.counter * 0x9e3779b97f4a7c15ull : 0);
    const U hash = group_hash(seed, position.tile, lane_index() + uint32_t(position.first_lane));
    signs = {hash, mix(hash + 1u)};
    random = mix(hash + 2u);
    live = Presence::first(position.count);
    mirrored = Presence::none();
    pivot = splat(0.0f);
    if (codec.pivot) {
      U run;
      pivot = gather(codec.pivot, position.channel(codec.channels, run));
      mirrored = {~open.low, ~open.high};
    } else if (gated) {
      live = {live.low & open.low, live.high & open.high};
    }
  }
};

// A head is the mean's sign, exponent and leading bits, and the scale as a multiple of the mean's
// size, in three bits of exponent and the rest.
struct Head {
  static constexpr float kOffset = 0.25f;
  static constexpr uint32_t kOffsetBits = 0x3e800000u;

  uint32_t mean_shift, scale_bits, scale_shift;
  float kept;  // 8 times the share of the coefficients that have codes

  SLIM_LANE explicit Head(int rate)
      : mean_shift(head_units(rate) == 1 ? 21 : 16),
        scale_bits(head_units(rate) == 1 ? 5 : 16),
        scale_shift(26 - scale_bits),
        kept(2 * lesser(rate, 4)) {}

  // No smaller than a sixteenth of the peak, which bounds the scale. NaN if the sum is not finite.
  SLIM_LANE F round_mean(F sum, F peak, U count) const {
    const F mean = sum / maximum(to_float(count), splat(1.0f));
    const F size = maximum(absolute(mean), peak * 0.0625f);
    const U rounded = (as_uint(size) + (1u << (mean_shift - 1))) >> mean_shift << mean_shift;
    const U bits = size >= 0x1p-120f ? rounded | (as_uint(mean) & 0x80000000u) : splat(0u);
    return as_float(absolute(sum) + peak < 0x1p126f ? bits : splat(0x7fc00000u));
  }

  // Rounds the scale up or down at random.
  SLIM_LANE U pack(F mean, F scale, U random) const {
    const U code =
        (as_uint(scale * kept + kOffset) - kOffsetBits + (random >> (32 - scale_shift))) >>
        scale_shift;
    const uint32_t top = (1u << scale_bits) - 1;
    return as_uint(mean) >> mean_shift << scale_bits | (code < top ? code : splat(top));
  }

  SLIM_LANE F mean(U head) const { return as_float(head >> scale_bits << mean_shift); }
  SLIM_LANE F scale(U head) const {
    const U code = head & ((1u << scale_bits) - 1);
    return (as_float((code << scale_shift) + kOffsetBits) - kOffset) / kept * absolute(mean(head));
  }
};

template <class T, class Tile>
SLIM_LANE void process(const FixedEncodeArgs& args, const Position& position, Tile& tile) {
  const FixedCodec& codec = args.codec;
  F v[kMaxGroup];
  Presence open = Presence::none();
  SLIM_UNROLL_GPU
  for (int first = 0; first < kMaxGroup; first += kBlock) {
    F x[kBlock];
    get_floats<T>(tile, first, x);
    SLIM_UNROLL
    for (int k = 0; k < kBlock; ++k) v[first + k] = x[k];
    if (!args.new_gate) continue;
    U bits = splat(0u);
    SLIM_UNROLL
    for (int k = 0; k < kBlock; ++k)
      bits = (x[k] <= args.low) | (x[k] >= args.high) ? bits : bits | 1u << k;
    open.add(first, bits);
  }
  if (args.new_gate) {
    const Presence valid = Presence::first(position.count);
    position.store_gate(args.new_gate, {open.low & valid.low, open.high & valid.high});
  }
  if (!args.data) return;
  if (codec.gate) open = position.load_gate(codec.gate);
  const Rotation rotation(codec, position, codec.gate || args.new_gate, open);

  F sum = splat(0.0f), peak = sum;
  SLIM_UNROLL_GPU
  for (int first = 0; first < kMaxGroup; first += kBlock) {
    F* x = v + first;
    if (codec.pivot) {
      SLIM_UNROLL
      for (int k = 0; k < kBlock; ++k)
        x[k] = flip(x[k] - rotation.pivot, rotation.mirrored.from(first), k);
    }
    F block = splat(0.0f);
    SLIM_UNROLL
    for (int k = 0; k < kBlock; ++k) {
      const F value = has(rotation.live.from(first), k) ? x[k] : splat(0.0f);
      block += value;
      peak = maximum(peak, absolute(value));
    }
    sum += block;
  }

  const Head head(codec.rate);
  const F mean = head.round_mean(sum, peak, rotation.live.count());
  const Mask usable = absolute(mean) > 0.0f;
  const Presence live = rotation.live.where(usable, Presence::none());
  const F inverse = 1.0f / absolute(mean);
  F energy = splat(0.0f);
  SLIM_UNROLL_GPU
  for (int first = 0; first < kMaxGroup; first += kBlock) {
    F* x = v + first;
    F block = splat(0.0f);
    SLIM_UNROLL
    for (int k = 0; k < kBlock; ++k) {
      const F distance = has(live.from(first), k) ? (x[k] - mean) * inverse : splat(0.0f);
      block += distance * distance;
      x[k] = flip(distance, rotation.signs.from(first), k);
    }
    energy += block;
    hadamard<1>(x);
  }

  const int heads = head_units(codec.rate);
  uint16_t* const units = position.row(args.data, heads + codec.rate);
  uint16_t* next = units + heads * kTileGroups;
  const F inverse_spread = energy > 0.0f ? 1.0f / square_root(energy) : splat(0.0f);
  F dot = splat(0.0f);
  SLIM_UNROLL_GPU
  for (int quarter = 0; quarter < 4; ++quarter) {
    const Quantiser q(codec.rate, quarter);
    if (q.width == 0) continue;
    hadamard<8>(v + 2 * quarter);
    hadamard<8>(v + 2 * quarter + 1);
    const F gain = inverse_spread / q.step;
    F block = splat(0.0f);
    U word = splat(0u);
    uint32_t filled = 0;
    SLIM_UNROLL
    for (int k = 0; k < kQuarter; ++k) {
      const F h = v[coefficient(k) + 2 * quarter];
      const U code =
          whole(minimum(maximum(h * gain + (q.top + 1.0f) * 0.5f, splat(0.0f)), splat(q.top)));
      block += h * q.level(code);
      word |= code << filled;
      filled += q.width;
      if (k % 2 == 1 && filled >= 16) {
        store(next, word & 0xffffu);
        next += kTileGroups;
        word >>= 16;
        filled -= 16;
      }
    }
    dot += block;
  }
  const U bits = head.pack(mean, dot > 0.0f ? energy / dot : splat(0.0f), rotation.random);
  store(units, bits & 0xffffu);
  if (heads == 2) store(units + kTileGroups, bits >> 16);
}

template <class T, class Tile>
SLIM_LANE void process(const FixedDecodeArgs& args, const Position& position, Tile& tile) {
  const FixedCodec& codec = args.codec;
  const int heads = head_units(codec.rate);
  const uint16_t* const units = position.row(args.data, heads + codec.rate);
  const U bits = heads == 2 ? load(units) | load(units + kTileGroups) << 16 : load(units);
  const Presence open = codec.gate ? position.load_gate(codec.gate) : Presence::none();
  const Rotation rotation(codec, position, codec.gate, open);
  const Deriver deriver(args.derivation, position);

  F v[kMaxGroup];
  const uint16_t* next = units + heads * kTileGroups;
  SLIM_UNROLL_GPU
  for (int quarter = 0; quarter < 4; ++quarter) {
    const Quantiser q(codec.rate, quarter);
    U word = splat(0u);
    uint32_t filled = 0;
    SLIM_UNROLL
    for (int k = 0; k < kQuarter; ++k) {
      if (k % 2 == 0 && filled < 2 * q.width) {
        word |= load(next) << filled;
        next += kTileGroups;
        filled += 16;
      }
      v[coefficient(k) + 2 * quarter] = q.level(word & ((1u << q.width) - 1));
      word >>= q.width;
      filled -= q.width;
    }
    hadamard<8>(v + 2 * quarter);
    hadamard<8>(v + 2 * quarter + 1);
  }

  const Head head(codec.rate);
  const F mean = head.mean(bits), scale = head.scale(bits);
  SLIM_UNROLL_GPU
  for (int first = 0; first < kMaxGroup; first += kBlock) {
    F y[kBlock];
    SLIM_UNROLL
    for (int k = 0; k < kBlock; ++k) y[k] = v[first + k];
    hadamard<1>(y);
    SLIM_UNROLL
    for (int k = 0; k < kBlock; ++k)
      y[k] = flip(y[k], rotation.signs.from(first), k) * scale + mean;
    if (codec.pivot) {
      SLIM_UNROLL
      for (int k = 0; k < kBlock; ++k)
        y[k] = flip(y[k], rotation.mirrored.from(first), k) + rotation.pivot;
    } else if (codec.gate) {
      SLIM_UNROLL
      for (int k = 0; k < kBlock; ++k) y[k] = has(open.from(first), k) ? y[k] : splat(0.0f);
    }
    if constexpr (T::kLargest < 0x1p16f) {  // noise must not look like an overflow
      const F largest = splat(T::kLargest);
      SLIM_UNROLL
      for (int k = 0; k < kBlock; ++k)
        y[k] = y[k] > largest ? largest : y[k] < -largest ? -largest : y[k];
    }
    deriver.set<T>(tile, first, y);
  }
}

template <class T, class Tile>
SLIM_LANE void process(const GateArgs& args, const Position& position, Tile& tile) {
  const Presence gate = position.load_gate(args.gate);
  const U shut = narrow(T{}, splat(args.shut)), open = narrow(T{}, splat(args.open));
  for (int first = 0; first < kMaxGroup; first += kBlock) {
    U bits[kBlock];
    SLIM_UNROLL
    for (int k = 0; k < kBlock; ++k) bits[k] = open;
    if (args.in) tile.get(first, bits);
    SLIM_UNROLL
    for (int k = 0; k < kBlock; ++k) bits[k] = has(gate.from(first), k) ? bits[k] : shut;
    tile.set(first, bits);
  }
}

}  // namespace slimtorch::SLIM_TARGET
