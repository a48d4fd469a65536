// Moves groups between a tensor and vectors that hold one group in each lane.
#pragma once

#include "codec/cpu_lookahead.h"
#include "codec/form.h"

namespace slimtorch::SLIM_TARGET {

// Whole lines bypass the cache where they would not stay in it: in a large tensor, or in rows a
// multiple of 2 KB apart, which evict each other.
template <class Bits>
SLIM_LANE bool streams(const Geometry& geometry, const Bits* out) {
  const uint64_t row_bytes = geometry.cell * sizeof(Bits);
  return kLanes * sizeof(Bits) == 64 && (reinterpret_cast<uintptr_t>(out) | row_bytes) % 64 == 0 &&
         geometry.in_full_rows() &&
         (row_bytes % 2048 == 0 || geometry.groups * kMaxGroup * sizeof(Bits) >= 16 << 20);
}

// Row i holds value i of each lane's group. Where a row is one vector in the tensor, it moves
// straight from and to there, so that the wait for memory overlaps the arithmetic.
template <class Bits>
struct Tile {
  static constexpr int kBlockLines = Lookahead::kLines / kParts / (kMaxGroup / kBlock);

  mutable U rows[kMaxGroup];
  mutable const Bits* source;  // until the last block has been got
  Bits* target;
  int64_t stride;
  bool streams;
  Lookahead* lookahead;

  SLIM_LANE U get(int i) const { return source ? load(source + i * stride) : rows[i]; }
  SLIM_LANE void set(int i, U bits) {
    if (!target)
      rows[i] = bits;
    else
      streams ? stream(target + i * stride, bits) : store(target + i * stride, bits);
  }
  SLIM_LANE void get(int first, U (&bits)[kBlock]) const {
    lookahead->fetch<kBlockLines / 2>();  // the encoder gets each block twice
    if (const Bits* p = source) {
      const int64_t step = stride;
      SLIM_UNROLL
      for (int k = 0; k < kBlock; ++k) rows[first + k] = bits[k] = load(p + (first + k) * step);
      if (first + kBlock == kMaxGroup) source = nullptr;
    } else {
      SLIM_UNROLL
      for (int k = 0; k < kBlock; ++k) bits[k] = rows[first + k];
    }
  }
  SLIM_LANE void set(int first, const U (&bits)[kBlock]) {
    lookahead->fetch<kBlockLines>();
    Bits* const p = target;
    const int64_t step = stride;
    if (p && streams) {
      SLIM_UNROLL
      for (int k = 0; k < kBlock; ++k) stream(p + (first + k) * step, bits[k]);
    } else if (p) {
      SLIM_UNROLL
      for (int k = 0; k < kBlock; ++k) store(p + (first + k) * step, bits[k]);
    } else {
      SLIM_UNROLL
      for (int k = 0; k < kBlock; ++k) rows[first + k] = bits[k];
    }
  }
};

// The groups of one vector, as spans of lanes whose groups are the same box at a fixed distance.
class Placement {
 public:
  SLIM_LANE void locate(const Geometry& geometry, int64_t index) {
    spans_ = 0;
    for (int lane = 0; lane < kLanes && index + lane < geometry.groups;) {
      const int lanes = lesser<int64_t>(geometry.neighbours(index + lane), kLanes - lane);
      span_[spans_++] = {geometry.locate(index + lane), lane, lanes};
      lane += lanes;
    }
  }

  SLIM_LANE U counts() const {
    U counts = splat(0u);
    for (const Span& span : *this)
      counts = span.mask() ? splat(uint32_t(span.group.count)) : counts;
    return counts;
  }

  SLIM_LANE Lane describe(const Codec& codec) const {
    const int64_t channels = codec.channels.value, stride = codec.geometry.neighbour_stride();
    const float *first = codec.thresholds, *second = first + channels;
    Lane lane{counts(), splat(*first), splat(*second)};
    if (channels == 1) return lane;
    for (Span span : *this) {
      const Division place = codec.channel_stride.divide(span.group.origin + span.group.phase);
      const int64_t channel = codec.channels.divide(place.quotient).remainder;
      const bool one_channel =
          place.remainder + (span.lanes - 1) * stride < codec.channel_stride.value;
      if (one_channel) {
        lane.threshold = span.mask() ? splat(first[channel]) : lane.threshold;
        lane.partial_threshold = span.mask() ? splat(second[channel]) : lane.partial_threshold;
      } else if (span.lanes == kLanes && stride == codec.channel_stride.value &&
                 channel + kLanes <= channels) {
        std::memcpy(&lane.threshold, first + channel, sizeof(F));
        std::memcpy(&lane.partial_threshold, second + channel, sizeof(F));
      } else {
        for (int i = 0; i < span.lanes; ++i, span.group.origin += stride) {
          lane.threshold[span.lane + i] = first[codec.channel(span.group)];
          lane.partial_threshold[span.lane + i] = second[codec.channel(span.group)];
        }
      }
    }
    return lane;
  }

  // Fills the tile, with zeros past each group's end.
  template <class Bits>
  SLIM_LANE void read(const Geometry& geometry, const Bits* x, Tile<Bits>& tile) const {
    tile.source = is_direct(geometry) ? x + span_[0].group.origin : nullptr;
    tile.stride = geometry.cell;
    if (tile.source) return;
    if (geometry.in_pairs()) return read_interleaved(geometry, x, tile);
    if (geometry.along()) return read_along(geometry, x, tile);
    const Group& group = span_[0].group;
    int filled = 0;
    if (is_whole()) {
      for (; filled < group.count; ++filled)
        tile.rows[filled] = load(x + geometry.at(group, filled));
    }
    for (; filled < padded(geometry.size); ++filled) tile.rows[filled] = splat(0u);
    if (is_whole()) return;
    for (const Span& span : *this) {
      for (int i = 0; i < span.group.count; ++i)
        load_some(tile.rows[i], x + geometry.at(span.group, i), span.lane, span.lanes);
    }
  }

  // Call before the tile is set, and `write` after.
  template <class Bits>
  SLIM_LANE void aim(const Geometry& geometry, Tile<Bits>& tile, Bits* out) const {
    tile.target = is_direct(geometry) ? out + span_[0].group.origin : nullptr;
    tile.stride = geometry.cell;
    tile.streams = streams(geometry, out);
  }

  template <class Bits>
  SLIM_LANE void write(const Geometry& geometry, const Tile<Bits>& tile, Bits* out) const {
    if (tile.target) return;
    if (geometry.in_pairs()) return write_interleaved(geometry, tile, out);
    if (geometry.along()) return write_along(geometry, tile, out);
    for (const Span& span : *this) {
      for (int i = 0; i < span.group.count; ++i)
        write_piece(out + geometry.at(span.group, i), tile.rows[i], span.lane, span.lanes);
    }
  }

  struct Span {
    Group group;
    int lane, lanes;

    SLIM_LANE Mask mask() const { return lane_index() - uint32_t(lane) < uint32_t(lanes); }
  };
  SLIM_LANE const Span* begin() const { return span_; }
  SLIM_LANE const Span* end() const { return span_ + spans_; }

 private:
  SLIM_LANE bool is_whole() const { return spans_ == 1 && span_[0].lanes == kLanes; }

  SLIM_LANE bool is_direct(const Geometry& geometry) const {
    return !geometry.along() && geometry.in_full_rows() && is_whole() &&
           span_[0].group.count == kMaxGroup;
  }

  template <class Bits>
  static SLIM_LANE void read_piece(U& x, const Bits* p, int first, int count) {
    count == kLanes ? void(x = load(p)) : load_some(x, p, first, count);
  }

  template <class Bits>
  static SLIM_LANE void write_piece(Bits* p, const U& x, int first, int count) {
    count == kLanes ? store(p, x) : store_some(p, x, first, count);
  }

  // How many of a group's values from i on, and before `limit`, lie in one row.
  static SLIM_LANE int row_rest(const Group& group, int i, int limit) {
    const int cell = group.phase + i;
    return lesser((group.row.quotient(cell) + 1) * group.row.value() - cell, limit - i);
  }

  // Calls piece(lane, offset, first, count) for the memory of the kLanes values from `block` on.
  template <class Visit>
  SLIM_LANE void visit_block(const Geometry& geometry, int block, const Visit& piece) const {
    const int64_t stride = geometry.neighbour_stride();
    for (const Span& span : *this) {
      const int limit = lesser(span.group.count, block + kLanes);
      for (int i = block, count; i < limit; i += count) {
        count = row_rest(span.group, i, limit);
        const int64_t offset = geometry.at(span.group, i);
        for (int l = 0; l < span.lanes; ++l)
          piece(span.lane + l, offset + l * stride, i - block, count);
      }
    }
  }

  SLIM_LANE bool is_square(int block) const {
    const Group& group = span_[0].group;
    return is_whole() && row_rest(group, block, group.count) >= kLanes;
  }

  template <class Bits>
  SLIM_LANE void read_along(const Geometry& geometry, const Bits* x, Tile<Bits>& tile) const {
    const int64_t stride = geometry.neighbour_stride();
    for (int block = 0; block < padded(geometry.size); block += kLanes) {
      U square[kLanes];
      U* rows = tile.rows + block;
      if (is_square(block)) {
        const Bits* p = x + geometry.at(span_[0].group, block);
        SLIM_UNROLL
        for (int l = 0; l < kLanes; ++l) square[l] = load(p + l * stride);
      } else if (is_whole()) {
        const Group& group = span_[0].group;
        SLIM_UNROLL
        for (int l = 0; l < kLanes; ++l) square[l] = splat(0u);
        for (int i = block, limit = lesser(group.count, block + kLanes), count; i < limit;
             i += count) {
          count = row_rest(group, i, limit);
          const Bits* p = x + geometry.at(group, i);
          SLIM_UNROLL
          for (int l = 0; l < kLanes; ++l) load_some(square[l], p + l * stride, i - block, count);
        }
      } else {
        for (int l = 0; l < kLanes; ++l) rows[l] = splat(0u);
        visit_block(geometry, block, [&](int lane, int64_t offset, int first, int count) {
          read_piece(rows[lane], x + offset, first, count);
        });
        SLIM_UNROLL
        for (int l = 0; l < kLanes; ++l) square[l] = rows[l];
      }
      transpose(square);
      SLIM_UNROLL
      for (int l = 0; l < kLanes; ++l) rows[l] = square[l];
    }
  }

  template <class Bits>
  SLIM_LANE void write_along(const Geometry& geometry, const Tile<Bits>& tile, Bits* out) const {
    const int64_t stride = geometry.neighbour_stride();
    for (int block = 0; block < geometry.size; block += kLanes) {
      U square[kLanes];
      SLIM_UNROLL
      for (int l = 0; l < kLanes; ++l) square[l] = tile.rows[block + l];
      transpose(square);
      if (is_square(block)) {
        Bits* p = out + geometry.at(span_[0].group, block);
        SLIM_UNROLL
        for (int l = 0; l < kLanes; ++l) store(p + l * stride, square[l]);
      } else if (is_whole()) {
        const Group& group = span_[0].group;
        for (int i = block, limit = lesser(group.count, block + kLanes), count; i < limit;
             i += count) {
          count = row_rest(group, i, limit);
          Bits* p = out + geometry.at(group, i);
          SLIM_UNROLL
          for (int l = 0; l < kLanes; ++l) store_some(p + l * stride, square[l], i - block, count);
        }
      } else {
        U rows[kLanes];
        SLIM_UNROLL
        for (int l = 0; l < kLanes; ++l) rows[l] = square[l];
        visit_block(geometry, block, [&](int lane, int64_t offset, int first, int count) {
          write_piece(out + offset, rows[lane], first, count);
        });
      }
    }
  }

  // Windows two values wide: a row of a span's windows is one stretch of memory, in which the
  // lanes' first and second values alternate.
  // Calls piece(half, offset, first, count) for the two vectors that hold such a row.
  template <class Visit>
  static SLIM_LANE void visit_pairs(const Geometry& geometry, const Span& span, int i,
                                    const Visit& piece) {
    const int begin = 2 * span.lane, end = begin + 2 * span.lanes;
    const int64_t offset = geometry.at(span.group, i);
    if (begin < kLanes) piece(0, offset, begin, lesser(end, kLanes) - begin);
    const int from = begin < kLanes ? kLanes : begin;
    if (from < end) piece(1, offset + from - begin, from - kLanes, end - from);
  }

  template <class Bits>
  SLIM_LANE void read_interleaved(const Geometry& geometry, const Bits* x, Tile<Bits>& tile) const {
    for (int i = 0; i < padded(geometry.size); i += 2) {
      U halves[2] = {splat(0u), splat(0u)};
      for (const Span& span : *this) {
        if (i >= span.group.count) continue;
        visit_pairs(geometry, span, i, [&](int half, int64_t offset, int first, int count) {
          read_piece(halves[half], x + offset, first, count);
        });
      }
      tile.rows[i] = __builtin_shuffle(halves[0], halves[1], lane_index() * 2u);
      tile.rows[i + 1] = __builtin_shuffle(halves[0], halves[1], lane_index() * 2u + 1u);
    }
  }

  template <class Bits>
  SLIM_LANE void write_interleaved(const Geometry& geometry, const Tile<Bits>& tile,
                                   Bits* out) const {
    for (int i = 0; i < geometry.size; i += 2) {
      U halves[2];
      interleave(tile.rows[i], tile.rows[i + 1], halves);
      for (const Span& span : *this) {
        if (i >= span.group.count) continue;
        visit_pairs(geometry, span, i, [&](int half, int64_t offset, int first, int count) {
          write_piece(out + offset, halves[half], first, count);
        });
      }
    }
  }

  Span span_[kLanes];
  int spans_;
};

}  // namespace slimtorch::SLIM_TARGET
