// Fetches coming tiles into the cache, a few lines at a time, while one is worked on. A tile has
// more rows than the hardware's prefetcher has streams.
#pragma once

#include "codec/geometry.h"

namespace slimtorch::SLIM_TARGET {

class Lookahead {
 public:
  static constexpr int kLines = 128;  // of a float32 tile

  template <class Bits>
  Lookahead(const Geometry& geometry, const Bits* first, const Bits* second = nullptr)
      : geometry_(geometry),
        tensors_{uintptr_t(first), uintptr_t(second)},
        element_(sizeof(Bits)),
        sweep_(geometry.reach() * element_ <= kSweepBytes ? geometry.reach() : 0) {
    // Without a sweep, each tile is taken to have the shape of the first.
    const int row_lines = (geometry.along() ? kMaxGroup : kTileGroups) / kLineValues;
    for (int line = 0; line < kLines; ++line) {
      const int row = line / row_lines, column = line % row_lines * kLineValues;
      const Group group = geometry.locate(geometry.along() ? row : column);
      const int value = geometry.along() ? column : row;
      const int64_t offset = value < group.count ? geometry.at(group, value) : 0;
      offsets_[line] = (sweep_ ? line * kLineValues : offset) * element_;
    }
  }

  SLIM_LANE void aim(int64_t tile) {
    const Group next = geometry_.locate((tile + 1) * kTileGroups);
    const int64_t swept = tile * kTileGroups * geometry_.size + sweep_;
    start_ = (sweep_ ? swept : next.origin + next.phase) * element_;
    line_ = 0;
  }

  template <int kCount>
  SLIM_LANE void fetch() {
    const int64_t* offsets = offsets_ + line_ % kLines;
    for (const uintptr_t tensor : tensors_) {
      if (tensor == 0) continue;
      SLIM_UNROLL
      for (int k = 0; k < kCount; ++k)
        __builtin_prefetch(reinterpret_cast<const void*>(tensor + start_ + offsets[k]));
    }
    line_ += kCount;
  }

 private:
  static constexpr int kLineValues = kTileGroups * kMaxGroup / kLines;
  static constexpr int64_t kSweepBytes = 1280 << 10;  // what stays in the cache until it is needed

  const Geometry& geometry_;
  uintptr_t tensors_[2];  // 0 for none
  int64_t element_;
  int64_t sweep_;  // if not 0, memory is fetched in order, this many values ahead
  int64_t start_ = 0, offsets_[kLines + 8] = {};  // a fetch may run past the last line
  uint32_t line_ = 0;
};

}  // namespace slimtorch::SLIM_TARGET
