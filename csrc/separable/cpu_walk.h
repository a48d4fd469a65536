// How the separable kernel moves through memory.
#pragma once

#include "separable/args.h"

namespace slimtorch::SLIM_TARGET {

// Walks the output pixels in blocks, and notes in `windows` where their taps lie.
class WindowWalk {
 public:
  WindowWalk(const SeparableArgs& a, const SeparableWork& work)
      : a_(a),
        in_(work.in),
        windows_(work.windows),
        row_(work.begin / a.x.out % a.y.out),
        column_(work.begin % a.x.out),
        image_(work.begin / a.x.out / a.y.out * a.y.in * a.x.in - work.skipped) {}

  // Whether the next block, of up to `count` pixels, is whole, with windows a column apart.
  SLIM_INLINE bool slides(int64_t count) const {
    return count >= kWindowBlock && column_ + kWindowBlock <= a_.x.out && a_.x.stride == 1 &&
           a_.x.dilation == 1;
  }

  // Takes up to `count` pixels. Returns how many floats to add to each pointer: along the inside of
  // a row, the last block's table serves again.
  SLIM_INLINE int64_t next_block(int64_t count) {
    const int64_t last = column_ + kWindowBlock - 1, taps = a_.taps();
    const bool is_regular = count >= kWindowBlock && last + 1 < a_.x.out &&
                            is_inside(a_.y, row_, row_) && is_inside(a_.x, column_, last);
    if (std::exchange(was_regular_, is_regular) && is_regular) {
      column_ += kWindowBlock;
      return shift_ += kWindowBlock * a_.x.stride * a_.in_channels;
    }
    for (int p = 0; p < kWindowBlock; ++p) {
      if (p < count)
        next_pixel(windows_ + p * taps);
      else
        for (int64_t tap = 0; tap < taps; ++tap) windows_[p * taps + tap] = a_.zeros;
    }
    return shift_ = 0;
  }

 private:
  // Whether the windows from `first` to `last` all miss the padding.
  static SLIM_INLINE bool is_inside(const Axis& axis, int64_t first, int64_t last) {
    return first * axis.stride >= axis.before &&
           last * axis.stride + (axis.kernel - 1) * axis.dilation < axis.before + axis.in;
  }

  SLIM_INLINE void next_pixel(const float** window) {
    const Axis &y = a_.y, &x = a_.x;
    const int64_t top = row_ * y.stride - y.before, left = column_ * x.stride - x.before;
    const uint64_t corner = (image_ + uint64_t(top) * x.in + left) * a_.in_channels;
    const uint64_t* offset = a_.offsets;
    if (is_inside(y, row_, row_) && is_inside(x, column_, column_)) {
      for (int64_t tap = 0, taps = a_.taps(); tap < taps; ++tap)
        window[tap] = in_ + (corner + offset[tap]);
    } else {
      for (int64_t i = 0; i < y.kernel; ++i) {
        const uint64_t width = uint64_t(top + i * y.dilation) < uint64_t(y.in) ? x.in : 0;
        for (int64_t j = 0; j < x.kernel; ++j, ++offset)
          *window++ = uint64_t(left + j * x.dilation) < width ? in_ + (corner + *offset) : a_.zeros;
      }
    }
    if (++column_ < x.out) return;
    column_ = 0;
    if (++row_ == y.out) row_ = 0, image_ += y.in * x.in;
  }

  const SeparableArgs a_;
  const float* const in_;
  const float** const windows_;
  int64_t row_, column_, image_;  // the last is the image's first input pixel
  int64_t shift_ = 0;
  bool was_regular_ = false;
};

// Prefetches memory evenly over the work on so many values of the output.
class Stream {
 public:
  Stream(const Upcoming& memory, int64_t values)
      : memory_(memory), rate_(lesser(double(memory.bytes) / values, kMaxRate)) {}

  SLIM_INLINE void advance(int64_t values) {
    due_ += rate_ * values;
    for (const int64_t due = due_; done_ < due; done_ += 64) {
      __builtin_prefetch(reinterpret_cast<const void*>(memory_.start + place_), 0, 2);
      if ((place_ += 64) >= memory_.run) place_ = 0, memory_.start += memory_.pitch;
    }
  }

 private:
  static constexpr double kMaxRate = 32;  // bytes a value. The rest is left to the hardware.

  Upcoming memory_;
  const double rate_;
  double due_ = 0;
  int64_t done_ = 0, place_ = 0;
};

}  // namespace slimtorch::SLIM_TARGET
