// A tile's record: the heads of its 32 groups, then their masks, then their bodies, with no gaps.
//
// A tile is `kParts` vectors of lanes. The back end supplies, for each part, a Tile with the
// lanes' values (get and set, by block or by value) and a Lane; and for the record a Writer
// (open, and merge, which ORs bits into one word for each lane).
#pragma once

#include "codec/form.h"

namespace slimtorch::SLIM_TARGET {

// The bit position of each lane's fields.
struct Places {
  U head, mask, body;
};

SLIM_LANE U head_bits(U form) { return form == uint32_t{kGraded} ? splat(kHeadBits) : splat(0u); }
SLIM_LANE U mask_bits(U head, U count) { return is_masked(head) ? count : splat(0u); }

template <class T>
SLIM_LANE U body_bits(const Codec& codec, const Plan& plan) {
  return preamble_bits<T>(codec, plan.form, plan.head) + plan.present.count() * plan.grid.width;
}

// Calls fields.field(lanes, value, bits) for each field that precedes the codes in a body.
template <class T, class Field>
SLIM_LANE void visit_preamble(const Codec& codec, Plan& plan, Field& fields) {
  const Mask partial = plan.form == uint32_t{kPartial}, wide = is_long(plan.form, plan.head);
  const Mask collapsed = partial | (plan.form == uint32_t{kFull});
  Extremes& e = plan.extremes;
  if (any(collapsed)) fields.field(collapsed, e.rest, T::kBits);
  if (any(wide)) {
    U base = as_uint(plan.grid.base), step = as_uint(plan.grid.step);
    fields.field(wide, base, 32);
    fields.field(wide, step, 32);
    plan.grid.base = as_float(base);
    plan.grid.step = as_float(step);
  }
  if (!any(partial)) return;
  if (codec.method.keeps_max) {
    fields.field(partial, e.max, T::kBits);
    fields.field(partial, e.max_position, position_bits(codec.geometry.size));
  }
  if (codec.method.keeps_min) {
    fields.field(partial, e.min, T::kBits);
    fields.field(partial, e.min_position, position_bits(codec.geometry.size));
  }
}

// Reads 32 bits at any position. A damaged table or head cannot lead it outside the data.
class Reader {
 public:
  SLIM_LANE Reader(const DecodeArgs& args, const TileEntry& entry) {
    const int64_t last = args.words - 2, start = lesser<uint64_t>(entry.start, last);
    record_ = args.data + start;
    last_ = lesser<int64_t>(last - start, 1 << 30);
  }

  SLIM_LANE U get(U position) const {
    const U word = position >> 5;
    return read_bits(record_, word < last_ ? word : splat(last_), position & 31u);
  }

  SLIM_LANE const uint32_t* address(uint32_t word) const { return record_ + lesser(word, last_); }

 private:
  const uint32_t* record_;
  uint32_t last_;
};

// Reads each lane's fields one after another.
struct Cursor {
  const Reader& reader;
  U position;

  SLIM_LANE void field(Mask lanes, U& value, uint32_t bits) {
    value = lanes ? reader.get(position) & Presence::ones(splat(bits)) : value;
    position = lanes ? position + bits : position;
  }
};

// Writes each lane's fields one after another. What spills into the next word waits for the field
// that follows it there, so a field costs one access.
template <class Writer>
class Appender {
 public:
  SLIM_LANE Appender(Writer& writer, U position) : writer_(writer), position_(position) {}

  SLIM_LANE void append(U value, U length) {
    const U shift = position_ & 31u;
    writer_.merge(position_ >> 5, spill_ | value << shift);
    spill_ = value >> 1 >> (31u - shift);
    position_ += length;
  }

  SLIM_LANE void field(Mask lanes, U value, uint32_t bits) {
    append(lanes ? value : splat(0u), lanes ? splat(bits) : splat(0u));
  }

  SLIM_LANE void finish() { writer_.merge(position_ >> 5, spill_); }

 private:
  Writer& writer_;
  U position_, spill_ = splat(0u);
};

// The length of the codes of a block's values [start, start + kCount).
template <int kCount, bool kDense>
SLIM_LANE U code_bits(U present, int start, U width) {
  return kDense ? width * uint32_t{kCount}
                : width * byte_popcount(present & ((1u << kCount) - 1) << start);
}

// Writes codes of at most 32 / kPerWord bits, a word of them at a time.
template <class T, int kPerWord, bool kDense, class Tile, class Writer>
SLIM_LANE void put_codes(const Tile& tile, int size, const Plan& plan, const Dither& dither,
                         Appender<Writer>& body) {
  const Grid& grid = plan.grid;
  const F inverse_step = grid.width != 0u ? 1.0f / grid.step : splat(0.0f);
  for (int first = 0; first < size; first += kBlock) {
    U bits[kBlock];
    tile.get(first, bits);
    const U present = plan.present.from(first);
    SLIM_UNROLL
    for (int start = 0; start < kBlock; start += kPerWord) {
      U word = splat(0u);
      SLIM_UNROLL
      for (int k = start + kPerWord - 1; k >= start; --k) {
        const U code =
            quantise(widen(T{}, bits[k]), grid.base, inverse_step, dither.from(first).at(k));
        const U longer = shift_in(word, grid.width, code);
        word = kDense ? longer : has(present, k) ? longer : word;
      }
      body.append(word, code_bits<kPerWord, kDense>(present, start, grid.width));
    }
  }
}

// Writes codes of any width, exact values among them.
template <class T, class Tile, class Writer>
SLIM_LANE void put_wide_codes(const Tile& tile, int size, const Plan& plan, const Dither& dither,
                              Appender<Writer>& body) {
  const Mask exact = is_exact(plan.form, plan.head);
  const F inverse_step = 1.0f / plan.grid.step;
  for (int i = 0; i < size; ++i) {
    const Mask live = ((plan.present.from(i) & 1u) != 0u) & (plan.grid.width != 0u);
    const U bits = tile.get(i);
    const U code =
        exact ? bits : quantise(widen(T{}, bits), plan.grid.base, inverse_step, dither.at(i));
    body.append(live ? code : splat(0u), live ? plan.grid.width : splat(0u));
  }
}

// Encodes one tile. Returns its forms; the record's place and length are the writer's to keep.
template <class T, class Tile, class Writer>
SLIM_LANE TileEntry encode_tile(const Codec& codec, int64_t index, const Tile* tiles,
                                const Lane* lanes, Writer& writer) {
  const int size = codec.geometry.size;
  Plan plans[kParts];
  Places places[kParts];
  TileEntry entry{};
  uint32_t end = 0;
  for (int p = 0; p < kParts; ++p) {
    plans[p] = choose_form<T>(tiles[p], codec, lanes[p]);
    entry.form_low |= ballot((plans[p].form & 1u) != 0u) << p * kLanes;
    entry.form_high |= ballot((plans[p].form & 2u) != 0u) << p * kLanes;
    places[p].head = allot(head_bits(plans[p].form), end);
  }
  for (int p = 0; p < kParts; ++p)
    places[p].mask = allot(mask_bits(plans[p].head, lanes[p].count), end);
  for (int p = 0; p < kParts; ++p) places[p].body = allot(body_bits<T>(codec, plans[p]), end);
  writer.open((end + 31) / 32);

  for (int p = 0; p < kParts; ++p) {
    Plan& plan = plans[p];
    const Mask masked = is_masked(plan.head);
    // A head lies at a multiple of its length, so within one word.
    if (codec.method.graded) writer.merge(places[p].head >> 5, plan.head << (places[p].head & 31u));
    if (any(masked)) {
      const Presence present = plan.present.where(masked, Presence::none());
      const U length = mask_bits(plan.head, lanes[p].count),
              low = length < 32u ? length : splat(32u);
      Appender<Writer> mask(writer, places[p].mask);
      mask.append(present.low, low);
      if (size > 32) mask.append(present.high, length - low);
      mask.finish();
    }

    Appender<Writer> body(writer, places[p].body);
    visit_preamble<T>(codec, plan, body);
    const Dither dither(codec.seed, index, lane_index() + uint32_t(p * kLanes));
    const U width = lanes[p].count != 0u ? plan.grid.width : splat(0u);
    if (any(width > 8u)) {
      put_wide_codes<T>(tiles[p], size, plan, dither, body);
    } else if (any(width != 0u)) {
      plan.grid.width = width;
      if (any(width > 4u))
        put_codes<T, 4, false>(tiles[p], size, plan, dither, body);
      else if (any(masked | (lanes[p].count != uint32_t(padded(size)))))
        put_codes<T, 8, false>(tiles[p], size, plan, dither, body);
      else
        put_codes<T, 8, true>(tiles[p], size, plan, dither, body);
    }
    body.finish();
  }
  return entry;
}

template <class T, int kPerWord, bool kDense, class Tile>
SLIM_LANE void get_codes(Tile& tile, int size, const Plan& plan, const Dither& dither, U position,
                         const Reader& reader) {
  const Grid& grid = plan.grid;
  const U code_mask = (splat(1u) << grid.width) - 1u;
  for (int first = 0; first < size; first += kBlock) {
    U bits[kBlock];
    const U present = plan.present.from(first);
    SLIM_UNROLL
    for (int start = 0; start < kBlock; start += kPerWord) {
      U word = reader.get(position);
      position += code_bits<kPerWord, kDense>(present, start, grid.width);
      SLIM_UNROLL
      for (int k = start; k < start + kPerWord; ++k) {
        bits[k] = narrow(T{}, restore(word, code_mask, grid, dither.from(first).at(k)));
        if (kDense) {
          word >>= grid.width;
        } else {
          const Mask live = has(present, k);
          bits[k] = live ? bits[k] : splat(0u);
          word = live ? word >> grid.width : word;
        }
      }
    }
    tile.set(first, bits);
  }
}

// Restores groups of any form, a value at a time.
template <class T, class Tile>
SLIM_LANE void get_wide_codes(Tile& tile, const Codec& codec, const Plan& plan,
                              const Dither& dither, U position, const Reader& reader) {
  const Mask exact = is_exact(plan.form, plan.head), partial = plan.form == uint32_t{kPartial};
  const Extremes& e = plan.extremes;
  const U nowhere = splat(uint32_t{kMaxGroup}), code_mask = Presence::ones(plan.grid.width);
  const U max_at = codec.method.keeps_max ? (partial ? e.max_position : nowhere) : nowhere;
  const U min_at = codec.method.keeps_min ? (partial ? e.min_position : nowhere) : nowhere;
  for (int i = 0; i < codec.geometry.size; ++i) {
    const Mask live = (plan.present.from(i) & 1u) != 0u;
    const U code = reader.get(position) & code_mask;
    U bits = exact ? code : narrow(T{}, restore(code, code_mask, plan.grid, dither.at(i)));
    bits = max_at == uint32_t(i) ? e.max : min_at == uint32_t(i) ? e.min : bits;
    tile.set(i, live ? bits : splat(0u));
    position = live ? position + plan.grid.width : position;
  }
}

// Restores groups that have no codes: each present value is the base.
template <class T, class Tile>
SLIM_LANE void fill_present(Tile& tile, int size, const Plan& plan) {
  const U base = narrow(T{}, plan.grid.base);
  for (int first = 0; first < size; first += kBlock) {
    U bits[kBlock];
    const U present = plan.present.from(first);
    SLIM_UNROLL
    for (int k = 0; k < kBlock; ++k) bits[k] = has(present, k) ? base : splat(0u);
    tile.set(first, bits);
  }
}

// A tile that holds a gradient. Setting a value to zero blocks the gradient there.
template <class T, class Tile>
struct Gate {
  Tile& tile;

  static SLIM_LANE U pass(U gradient, U bits) {
    return overlap(bits, splat(kMagnitude<T>)) ? gradient : splat(0u);
  }
  SLIM_LANE void set(int i, U bits) { tile.set(i, pass(tile.get(i), bits)); }
  SLIM_LANE void set(int first, const U (&bits)[kBlock]) {
    U gradient[kBlock];
    tile.get(first, gradient);
    SLIM_UNROLL
    for (int k = 0; k < kBlock; ++k) gradient[k] = pass(gradient[k], bits[k]);
    tile.set(first, gradient);
  }
};

// With `kGate` the tiles hold a gradient, and only the masks of graded groups are read.
template <class T, bool kGate, class Tile>
SLIM_LANE void decode_tile(const DecodeArgs& args, int64_t index, const TileEntry& entry,
                           Tile* tiles, const Lane* lanes) {
  const Reader reader(args, entry);
  const Codec& codec = args.codec;
  const int size = codec.geometry.size;
  Plan plans[kParts];
  uint32_t end = 0;
  for (int p = 0; p < kParts; ++p) {
    const U lane = lane_index() + uint32_t(p * kLanes);
    const U form = (splat(entry.form_low) >> lane & 1u) | (splat(entry.form_high) >> lane & 1u)
                                                              << 1;
    plans[p].form = form;
    plans[p].head = splat(0u);
    if (codec.method.graded) {
      plans[p].head = reader.get(allot(head_bits(form), end)) & Presence::ones(head_bits(form));
    }
    plans[p].grid = grid_of<T>(form, plans[p].head, lanes[p].threshold);
  }
  for (int p = 0; p < kParts; ++p) {
    Presence& present = plans[p].present;
    present = Presence::first(lanes[p].count);
    const Mask masked = is_masked(plans[p].head);
    if (!any(masked)) continue;
    const U position = allot(mask_bits(plans[p].head, lanes[p].count), end);
    const Presence mask{present.low & reader.get(position),
                        present.high & reader.get(position + 32u)};
    present = mask.where(masked, present);
  }

  for (int p = 0; p < kParts; ++p) {
    Plan& plan = plans[p];
    Grid& grid = plan.grid;
    plan.extremes = {splat(0u), splat(0u), splat(0u), splat(0u), splat(0u)};
    Cursor body{reader, allot(body_bits<T>(codec, plan), end)};
    visit_preamble<T>(codec, plan, body);
    grid.base = grid.width == 0u ? widen(T{}, plan.extremes.rest) : grid.base;
    grid.width = lanes[p].count != 0u ? grid.width : splat(0u);
    if (kGate) {
      const Mask quantised = (grid.width != 0u) & !is_exact(plan.form, plan.head);
      grid = {quantised ? splat(1.0f) : grid.base, splat(0.0f), quantised ? splat(0u) : grid.width};
    }

    const U position = body.position;
    const Dither dither(codec.seed, index, lane_index() + uint32_t(p * kLanes));
    const bool wide = any((grid.width > 8u) | (plan.form == uint32_t{kPartial}));
    if constexpr (kGate) {
      Gate<T, Tile> gate{tiles[p]};
      wide ? get_wide_codes<T>(gate, codec, plan, dither, position, reader)
           : fill_present<T>(gate, size, plan);
    } else if (wide)
      get_wide_codes<T>(tiles[p], codec, plan, dither, position, reader);
    else if (!any(grid.width != 0u))
      fill_present<T>(tiles[p], size, plan);
    else if (any(grid.width > 4u))
      get_codes<T, 4, false>(tiles[p], size, plan, dither, position, reader);
    else if (any(is_masked(plan.head)))
      get_codes<T, 8, false>(tiles[p], size, plan, dither, position, reader);
    else
      get_codes<T, 8, true>(tiles[p], size, plan, dither, position, reader);
  }
}

}  // namespace slimtorch::SLIM_TARGET
