// The form of a group: its statistics, the choice of form, its head and its dither.
//
// This file and record.h are the one definition of the format in docs/format.md. They are written
// over lanes (simd/lanes.h): a lane holds one group, and is a CUDA thread or one element of a CPU
// vector. No product is fused with a sum, so every back end computes the same bits.
#pragma once

#include "codec/args.h"

namespace slimtorch::SLIM_TARGET {

enum Form : uint32_t { kFull, kPartial, kRaw, kGraded };

// A graded group's 16-bit head: kind (3 bits), masked (1), then base (8) and step (4) for kinds 0
// to 5, whose width is kind + 1, or the width for a long head.
constexpr uint32_t kHeadBits = 16, kLongKind = 6, kExactKind = 7, kMaskedBit = 8;
constexpr float kBaseUnit = 0.25f, kStepUnit = 255.0f / 2048;  // as shares of the threshold
constexpr int kBlock = 8;  // values that a lane takes from its tile at a time

// The values that a tile holds for a group of `size`: whole blocks.
SLIM_INLINE constexpr int padded(int size) { return (size + kBlock - 1) & -kBlock; }

// Every bit of a T but its sign.
template <class T>
constexpr uint32_t kMagnitude = ~0u >> (33 - T::kBits);

// One bit for each of a group's values.
struct Presence {
  U low, high;

  static SLIM_LANE U ones(U count) {
    return count >= 32u ? splat(~0u) : (splat(1u) << (count & 31u)) - 1u;
  }
  static SLIM_LANE Presence none() { return {splat(0u), splat(0u)}; }
  static SLIM_LANE Presence first(U count) {
    return {ones(count), ones(count > 32u ? count - 32u : splat(0u))};
  }
  SLIM_LANE U from(int i) const { return (i < 32 ? low : high) >> (i & 31); }
  SLIM_LANE void add(int i, U bits) {
    if (i < 32)
      low |= bits << i;
    else
      high |= bits << (i - 32);
  }
  SLIM_LANE U count() const { return popcount(low) + popcount(high); }
  SLIM_LANE Presence where(Mask m, const Presence& other) const {
    return {m ? low : other.low, m ? high : other.high};
  }
};

SLIM_LANE Mask has(U present, int k) { return overlap(present, splat(1u << k)); }

// What the geometry and the caller say about each lane's group.
struct Lane {
  U count;
  F threshold, partial_threshold;
};

// Statistics of the values that `present` marks. Those of no values are 0.
struct Stats {
  F low, high, sum;
  Presence present;

  static SLIM_LANE Stats empty() {
    return {as_float(splat(0x7f800000u)), as_float(splat(0xff800000u)), splat(0.0f),
            Presence::none()};
  }
  SLIM_LANE void add(Mask live, F x) {
    low = live ? minimum(low, x) : low;
    high = live ? maximum(high, x) : high;
    sum = live ? sum + x : sum;
  }
  // Adding 0 turns -0 into +0, on which the min and max instructions of the back ends disagree.
  SLIM_LANE void close(U count) {
    low = count == 0u ? splat(0.0f) : low + 0.0f;
    high = count == 0u ? splat(0.0f) : high + 0.0f;
  }
  SLIM_LANE F mean(U count) const {
    return minimum(maximum(sum / maximum(to_float(count), splat(1.0f)), low), high) + 0.0f;
  }
  template <class T>
  SLIM_LANE U representative(Representative which, U count) const {
    return narrow(T{}, which == kMean ? mean(count) : which == kMax ? high : low);
  }
  SLIM_LANE Mask within(F value, F bound) const {
    return (low == high) | (maximum(high - value, value - low) < bound);
  }
};

// Statistics of the non-zero values (`kSkipZeros`) or of all. The tile is 0 past a group's end.
template <class T, bool kSkipZeros, class Tile>
SLIM_LANE Stats gather_stats(const Tile& tile, int size, const Lane& lane) {
  // At threshold 0 a negative zero counts as non-zero, so that its sign survives.
  const U significant = lane.threshold > 0.0f ? splat(kMagnitude<T>) : splat(~0u);
  Stats stats = Stats::empty();
  for (int first = 0; first < size; first += kBlock) {
    U bits[kBlock], present = splat(0u);
    tile.get(first, bits);
    SLIM_UNROLL
    for (int k = 0; k < kBlock; ++k) {
      const Mask live =
          kSkipZeros ? overlap(bits[k], significant) : lane.count > uint32_t(first + k);
      stats.add(live, widen(T{}, bits[k]));
      present = live ? present | 1u << k : present;
    }
    stats.present.add(first, present);
  }
  return stats;
}

// The partial form: the first max and min with their positions, and one value for the rest.
struct Extremes {
  U rest, max, max_position, min, min_position;
};

SLIM_INLINE constexpr uint32_t position_bits(int size) {
  return (size > 1) + (size > 2) + (size > 4) + (size > 8) + (size > 16) + (size > 32);
}

template <class T>
SLIM_INLINE uint32_t partial_bits(const Codec& codec) {
  const uint32_t kept = codec.method.keeps_max + codec.method.keeps_min;
  return T::kBits + kept * (T::kBits + position_bits(codec.geometry.size));
}

template <class T, class Tile>
SLIM_LANE Stats split_extremes(const Tile& tile, const Codec& codec, const Lane& lane,
                               const Stats& all, Extremes& out) {
  const Method& method = codec.method;
  const U unseen = splat(uint32_t{kMaxGroup});
  U max_at = method.keeps_max ? unseen : splat(0u), min_at = method.keeps_min ? unseen : splat(0u);
  U others = splat(0u);
  Stats rest = Stats::empty();
  for (int i = 0; i < codec.geometry.size; ++i) {
    const F x = widen(T{}, tile.get(i));
    const Mask live = lane.count > uint32_t(i);
    const Mask is_max = live & (max_at == unseen) & (x == all.high);
    const Mask is_min = live & (min_at == unseen) & (x == all.low) & !is_max;
    const Mask is_other = live & !(is_max | is_min);
    max_at = is_max ? splat(uint32_t(i)) : max_at;
    min_at = is_min ? splat(uint32_t(i)) : min_at;
    others = is_other ? others + 1u : others;
    rest.add(is_other, x);
  }
  rest.close(others);
  out = {rest.representative<T>(method.representative, others), narrow(T{}, all.high), max_at,
         narrow(T{}, all.low), min_at};
  return rest;
}

// How a group's values map to codes: value = base + (code - dither) * step, or its own bits.
struct Grid {
  F base, step;
  U width;  // bits in a code; 0 in the full and partial forms
};

SLIM_LANE Mask is_long(U form, U head) {
  return (form == uint32_t{kGraded}) & ((head & 7u) == kLongKind);
}
SLIM_LANE Mask is_masked(U head) { return (head & kMaskedBit) != 0u; }
SLIM_LANE Mask is_exact(U form, U head) {
  return (form == uint32_t{kRaw}) | ((head & 7u) == kExactKind);
}

// The grid that a head describes. A long head's base and step are in the group's body instead.
template <class T>
SLIM_LANE Grid grid_of(U form, U head, F threshold) {
  const Mask graded = form == uint32_t{kGraded};
  const F base = (to_float(head >> 4 & 255u) - 128.0f) * (threshold * kBaseUnit);
  const F step = to_float((head >> 12) + 1u) * (threshold * kStepUnit);
  U width = is_long(form, head) ? (head >> 4 & 15u) + 1u : (head & 7u) + 1u;
  width = is_exact(form, head) ? splat(T::kBits) : graded ? width : splat(0u);
  return {graded ? base : splat(0.0f), graded ? step : splat(0.0f), width};
}

// floor and ceil, for |x| < 2^22.
SLIM_LANE F round_down(F x) {
  const F nearest = (x + 0x1.8p23f) - 0x1.8p23f;
  return nearest > x ? nearest - 1.0f : nearest;
}
SLIM_LANE F round_up(F x) { return -round_down(-x); }

// The fewest bits, at least 1, whose codes cover `steps` steps.
SLIM_LANE U width_for(F steps) {
  return (as_uint(maximum(round_up(steps), splat(1.0f))) >> 23) - 126u;
}
SLIM_LANE F top_code(U width) { return to_float((splat(1u) << (width & 31u)) - 1u); }

struct Fit {
  Mask found;
  U head;
  F long_base, long_step;
};

// The narrowest grid over [low, high] whose values, rounded to T, stay within the threshold.
template <class T>
SLIM_LANE Fit fit_grid(F low, F high, F threshold) {
  constexpr float kPadding = 1.0f + 0x1p-18f;  // keeps codes in range whatever fp32 rounds
  // Rounding to T adds its roundoff, but never more than doubles an error: the input is a T.
  const F reach = maximum(-low, high) + threshold;
  const F allowed = maximum(threshold - (reach * T::kRoundoff + T::kUnderflow), threshold * 0.499f);
  const F widest = (allowed - ((high - low) + threshold * 4.0f) * 0x1p-20f) * 2.0f;
  const Mask usable =
      (threshold >= 0x1p-100f) & (reach <= T::kLargest) & (widest >= threshold * 0.5f);

  const F base_unit = threshold * kBaseUnit, step_unit = threshold * kStepUnit;
  F base = round_down(low / base_unit);
  base = base * base_unit > low ? base - 1.0f : base;
  const F span = (high - base * base_unit) * kPadding;
  const F most_units = minimum(round_down(widest / step_unit), splat(16.0f));
  const F steps = span / (most_units * step_unit);
  const U width = width_for(steps);
  const F units =
      minimum(maximum(round_up(span / (top_code(width) * step_unit)), splat(1.0f)), most_units);
  const Mask fits_short = usable & (base >= -128.0f) & (base <= 127.0f) & (steps <= 63.0f);
  const U short_head = (width - 1u) | whole(fits_short ? base + 128.0f : splat(0.0f)) << 4 |
                       whole(fits_short ? units - 1.0f : splat(0.0f)) << 12;
  if (!any(usable & !fits_short)) return {fits_short, short_head, splat(0.0f), splat(0.0f)};

  const F long_span = (high - low) * kPadding, long_steps = long_span / widest;
  const U long_width = width_for(long_steps);
  return {Mask(fits_short | (usable & (long_steps <= 65535.0f))),
          fits_short ? short_head : kLongKind | (long_width - 1u) << 4, low,
          maximum(long_span / top_code(long_width), widest * 0x1p-10f)};
}

// All that a record holds about a group, its codes apart.
struct Plan {
  U form, head;
  Presence present;  // the values that have a code
  Grid grid;
  Extremes extremes;  // `rest` is also the full form's value
};

// The length of the fields that precede a group's codes in its body.
template <class T>
SLIM_LANE U preamble_bits(const Codec& codec, U form, U head) {
  return form == uint32_t{kFull}      ? splat(T::kBits)
         : form == uint32_t{kPartial} ? splat(partial_bits<T>(codec))
         : is_long(form, head)        ? splat(64u)
                                      : splat(0u);
}

template <class T, class Tile>
SLIM_LANE Plan choose_form(const Tile& tile, const Codec& codec, const Lane& lane) {
  const Method& method = codec.method;
  const int size = codec.geometry.size;
  Stats stats = method.graded ? gather_stats<T, true>(tile, size, lane)
                              : gather_stats<T, false>(tile, size, lane);
  const U present = stats.present.count();
  stats.close(present);
  const Mask finite = (as_uint(stats.sum) & 0x7fffffffu) < 0x7f800000u;
  const Mask has_zeros = present != lane.count;
  const F mean = stats.mean(present);
  const F difference = method.difference == kMaxMean   ? stats.high - mean
                       : method.difference == kMeanMin ? mean - stats.low
                                                       : stats.high - stats.low;
  Plan plan{splat(uint32_t{kRaw}), splat(0u), {}, {}, {}};
  U bits = lane.count * T::kBits;
  Fit fit{};

  if (method.graded) {
    fit = fit_grid<T>(stats.low, stats.high, lane.threshold);
    const U overhead = has_zeros ? lane.count + kHeadBits : splat(kHeadBits);
    const U graded = splat(uint32_t{kGraded});
    const U coded = preamble_bits<T>(codec, graded, fit.head) +
                    present * grid_of<T>(graded, fit.head, lane.threshold).width;
    const Mask quantised = fit.found & finite & (coded < present * T::kBits);
    const U graded_bits = overhead + (quantised ? coded : present * T::kBits);
    const U head =
        (quantised ? fit.head : splat(kExactKind)) | (has_zeros ? splat(kMaskedBit) : splat(0u));
    plan.form = graded_bits < bits ? graded : plan.form;
    plan.head = graded_bits < bits ? head : plan.head;
    bits = graded_bits < bits ? graded_bits : bits;
  }

  const U shared = stats.representative<T>(method.representative, present);
  const F shared_value = widen(T{}, shared);
  Mask full = finite;
  if (method.difference != kNoDifference) full &= difference < lane.threshold;
  if (method.graded) {  // zeros stay zeros, and nothing else collapses to zero
    full &= stats.within(shared_value, lane.threshold) & !has_zeros & (shared_value != 0.0f);
    full |= present == 0u;
  }

  const uint32_t kept = method.keeps_max + method.keeps_min;
  Mask partial = finite & !full & (lane.count > kept) & (difference < lane.partial_threshold);
  if (kept > 0 && any(partial)) {
    const Stats rest = split_extremes<T>(tile, codec, lane, stats, plan.extremes);
    if (method.graded) {
      const F rest_value = widen(T{}, plan.extremes.rest);
      partial &= rest.within(rest_value, lane.threshold) & (bits > partial_bits<T>(codec)) &
                 !has_zeros & (rest_value != 0.0f) & (stats.low != 0.0f) & (stats.high != 0.0f);
    }
    plan.form = partial ? splat(uint32_t{kPartial}) : plan.form;
  }

  plan.form = lane.count == 0u ? splat(uint32_t{kRaw}) : full ? splat(uint32_t{kFull}) : plan.form;
  plan.extremes.rest = full ? shared : plan.extremes.rest;
  plan.head = plan.form == uint32_t{kGraded} ? plan.head : splat(0u);
  plan.present = stats.present.where(is_masked(plan.head), Presence::first(lane.count));
  plan.grid = grid_of<T>(plan.form, plan.head, lane.threshold);
  plan.grid.base = is_long(plan.form, plan.head) ? fit.long_base : plan.grid.base;
  plan.grid.step = is_long(plan.form, plan.head) ? fit.long_step : plan.grid.step;
  return plan;
}

SLIM_LANE U mix(U h) {
  h = (h ^ h >> 16) * 0x45d9f3bu;
  h = (h ^ h >> 16) * 0x45d9f3bu;
  return h ^ h >> 16;
}

SLIM_LANE U group_hash(uint64_t seed, int64_t tile, U lane) {
  const uint64_t first = uint64_t(tile) * kTileGroups;
  return mix(mix((lane + uint32_t(first)) ^ uint32_t(seed)) +
             uint32_t((seed >> 32) + (first >> 32)));
}

// A group's dither is a golden-ratio sequence from a hashed start. Each term is uniform, which
// makes rounding unbiased, and neighbouring terms repel, so errors cancel in a sum.
class Dither {
 public:
  SLIM_LANE Dither(uint64_t seed, int64_t tile, U lane) : start_(group_hash(seed, tile, lane)) {}

  // The sequence from term `first` on.
  SLIM_LANE Dither from(int first) const { return Dither(start_ + uint32_t(first) * kGolden); }

  // Uniform in [1, 2).
  SLIM_LANE F at(int i) const {
    return as_float(splice(start_ + uint32_t(i) * kGolden, splat(0x7fffffu), splat(0x3f800000u)));
  }

 private:
  static constexpr uint32_t kGolden = 5184445;  // 2^23 over the golden ratio

  SLIM_LANE explicit Dither(U start) : start_(start) {}

  U start_;
};

SLIM_LANE U quantise(F x, F base, F inverse_step, F dither) {
  return whole((x - base) * inverse_step + dither, 1);
}

// The code is the bits of `word` under `code_mask`.
SLIM_LANE F restore(U word, U code_mask, const Grid& grid, F dither) {
  const F centre =
      as_float(splice(word, code_mask, splat(0x4b000000u))) - (0x1p23f - 1.5f);  // code + 1.5
  return (centre - dither) * grid.step + grid.base;
}

}  // namespace slimtorch::SLIM_TARGET
