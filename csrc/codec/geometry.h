// Where each group's values lie in a dense tensor. docs/format.md defines the two groupings.
#pragma once

#include "common/base.h"

namespace slimtorch {

constexpr int kMaxGroup = 64;    // values in a group
constexpr int kTileGroups = 32;  // groups in a tile

// A divisor up to 64 and its reciprocal in one word; exact for dividends below 1024.
struct SmallDivisor {
  uint32_t word;

  static SLIM_INLINE SmallDivisor of(uint32_t value) { return {(65536 / value + 1) << 8 | value}; }
  SLIM_INLINE int value() const { return word & 255; }
  SLIM_INLINE int quotient(int n) const { return n * (word >> 8) >> 16; }
  SLIM_INLINE SmallDivisor clipped(int64_t limit) const {
    return limit < value() ? of(static_cast<uint32_t>(limit)) : *this;
  }
};

// A group is `count` cells, from cell `phase` on, of a box of planes, rows and cells.
struct Group {
  int64_t origin;  // offset of the box's first cell
  int count, phase;
  SmallDivisor row;    // cells in a row
  SmallDivisor plane;  // rows in a plane

  SLIM_INLINE bool in_one_row() const { return phase + count <= row.value(); }
};

class Geometry {
 public:
  int64_t groups;
  int size;      // values in a whole group
  int64_t cell;  // distance between two cells of a row

  // Runs of `length` values of one channel of a contiguous (outer, channels, inner) tensor.
  static Geometry runs(const int64_t* shape, int length) {
    const int64_t channels = shape[1], inner = shape[2];
    if (inner == 1 || channels == 1) {
      const int64_t as_windows[] = {1, 1, 1, shape[0] * inner, channels}, window[] = {1, 1, length};
      return windows(as_windows, window);
    }
    Geometry g{};
    g.is_runs_ = true;
    g.size = length;
    g.positions_ = shape[0] * inner;
    g.groups = ceil_div(g.positions_, length) * channels;
    g.cell = 1;
    g.fastest_ = channels;
    g.inner_ = inner;
    g.row_ = SmallDivisor::of(lesser<int64_t>(g.inner_.value, kMaxGroup));
    g.plane_ = SmallDivisor::of(kMaxGroup);
    g.row_stride_ = (channels - 1) * inner + g.row_.value();
    g.granule_ = length | inner;
    return g;
  }

  // Windows over the middle dimensions of a contiguous (outer, depth, height, width, inner) tensor.
  static Geometry windows(const int64_t* shape, const int64_t* window) {
    Geometry g{};
    g.size = 1;
    g.groups = shape[0] * shape[4];
    for (int d = 0; d < 3; ++d) {
      g.extent_[d] = shape[d + 1];
      g.window_[d] = window[d];
      g.steps_[d] = ceil_div(shape[d + 1], window[d]);
      g.groups *= ceil_div(shape[d + 1], window[d]);
      g.size *= window[d];
    }
    g.cell = shape[4];
    g.fastest_ = shape[4];
    g.row_ = SmallDivisor::of(window[2]);
    g.plane_ = SmallDivisor::of(window[1]);
    g.row_stride_ = shape[3] * shape[4];
    g.plane_stride_ = shape[2] * g.row_stride_;
    g.granule_ = g.cell == 1 ? window[2] | shape[3] : g.cell;
    g.whole_windows_ = shape[3] / window[2];
    g.is_line_ = shape[0] * shape[1] * shape[2] == 1 && g.size == window[2];
    return g;
  }

  SLIM_INLINE int64_t tiles() const { return ceil_div(groups, kTileGroups); }

  // Whether memory is contiguous along a group's rows. If not, it is across consecutive groups.
  SLIM_INLINE bool along() const { return cell == 1; }

  // Whether the contiguous direction divides into aligned pieces of `values`, a power of two.
  SLIM_INLINE bool divides_into(int values) const { return (granule_ & (values - 1)) == 0; }

  // Whether a whole group is one row of 64 cells.
  SLIM_INLINE bool in_full_rows() const { return !is_runs_ && window_[2] == kMaxGroup; }

  // Whether every group's rows are two adjacent values, with the next group's right behind them.
  SLIM_INLINE bool in_pairs() const {
    return !is_runs_ && along() && window_[2] == 2 && divides_into(2);
  }

  // How many groups from `index` on are the same box moved by `neighbour_stride()` each.
  SLIM_INLINE int64_t neighbours(int64_t index) const {
    if (is_runs_ || !along()) return fastest_.value - fastest_.divide(index).remainder;
    const int64_t whole = whole_windows_ - steps_[2].divide(index).remainder;
    return whole > 0 ? whole : 1;
  }
  SLIM_INLINE int64_t neighbour_stride() const {
    return is_runs_ ? inner_.value : along() ? window_[2] : 1;
  }

  // For runs that cross samples, how far a tile's values may lie beyond its share of memory.
  SLIM_INLINE int64_t reach() const {
    return is_runs_ ? fastest_.value * (inner_.value + size) : 0;
  }

  // The group with this index. Past the last one it is empty.
  SLIM_INLINE Group locate(int64_t index) const {
    if (index >= groups) return {0, 0, 0, row_, plane_};
    const Division place = fastest_.divide(index);
    return is_runs_ ? locate_run(place.quotient, place.remainder)
                    : locate_window(place.quotient, place.remainder);
  }

  // The offset of a group's value i.
  SLIM_INLINE int64_t at(const Group& group, int i) const {
    const int cells = group.phase + i;
    const int rows = group.row.quotient(cells), planes = group.plane.quotient(rows);
    return group.origin + (cells - rows * group.row.value()) * cell +
           (rows - planes * group.plane.value()) * row_stride_ + planes * plane_stride_;
  }

 private:
  // A run continues in the next sample. A row longer than a group is seen as its last 64 cells.
  SLIM_INLINE Group locate_run(int64_t run, int64_t channel) const {
    const Division start = inner_.divide(run * size);
    const int phase = row_.value() - lesser<int64_t>(inner_.value - start.remainder, row_.value());
    const int64_t first =
        (start.quotient * fastest_.value + channel) * inner_.value + start.remainder;
    const int count = lesser<int64_t>(size, positions_ - run * size);
    return {first - phase, count, phase, row_, plane_};
  }

  SLIM_INLINE Group locate_window(int64_t window, int64_t inner) const {
    if (is_line_) {
      const int count = lesser<int64_t>(size, extent_[2] - window * window_[2]);
      return {window * window_[2] * cell + inner, count, 0, row_, plane_};
    }
    const Division w = steps_[2].divide(window), h = steps_[1].divide(w.quotient),
                   d = steps_[0].divide(h.quotient);
    const int64_t z = d.remainder * window_[0], y = h.remainder * window_[1],
                  x = w.remainder * window_[2];
    const SmallDivisor row = row_.clipped(extent_[2] - x), plane = plane_.clipped(extent_[1] - y);
    const int count = lesser<int64_t>(window_[0], extent_[0] - z) * plane.value() * row.value();
    return {(d.quotient * extent_[0] + z) * plane_stride_ + y * row_stride_ + x * cell + inner,
            count, 0, row, plane};
  }

  bool is_runs_, is_line_;
  Divisor fastest_;  // groups that share one position: channels for runs, inner for windows
  SmallDivisor row_, plane_;
  int64_t row_stride_, plane_stride_, granule_;
  Divisor inner_;  // runs
  int64_t positions_;
  Divisor steps_[3];                               // windows
  int64_t extent_[3], window_[3], whole_windows_;  // the last: across the width
};

}  // namespace slimtorch
