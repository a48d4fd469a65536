// A pooling index as its place in its window. One code more, 0, stands for index 0 outside the
// window, which torch's channels_last CUDA kernel gives for a window of nothing but -inf.
#pragma once

#include "fields/args.h"

namespace slimtorch {

// The windows of consecutive indices.
class WindowCursor {
 public:
  SLIM_INLINE WindowCursor(const Pooling& pooling, int64_t element) : p_(pooling) {
    Division place = p_.inner.divide(element);
    inner_ = place.remainder;
    SLIM_UNROLL
    for (int d = 2; d >= 0; --d) {
      place = p_.output[d].divide(place.quotient);
      position_[d] = place.remainder;
    }
  }

  SLIM_INLINE void advance() {
    if (++inner_ < p_.inner.value) return;
    inner_ = 0;
    SLIM_UNROLL
    for (int d = 2; d >= 0; --d) {
      if (++position_[d] < p_.output[d].value) return;
      position_[d] = 0;
    }
  }

  SLIM_INLINE uint32_t encode(int64_t index) const {
    const Division x = p_.input[2].divide(index);
    const Division y = is_planar() ? Division{0, x.quotient} : p_.input[1].divide(x.quotient);
    const int64_t place[3] = {y.quotient, y.remainder, x.remainder};
    uint64_t code = 0;
    bool inside = true;
    SLIM_UNROLL
    for (int d = 0; d < 3; ++d) {
      const uint64_t offset = place[d] - corner(d);
      inside &= offset < uint64_t(p_.window[d].value);
      code = code * p_.window[d].value + offset;
    }
    return inside ? code + 1 : 0;
  }

  SLIM_INLINE int64_t decode(uint32_t code) const {
    if (code == 0) return 0;
    const Division x = p_.window[2].divide(code - 1);
    const Division y = is_planar() ? Division{0, x.quotient} : p_.window[1].divide(x.quotient);
    const int64_t row = (corner(0) + y.quotient) * p_.input[1].value + corner(1) + y.remainder;
    return row * p_.input[2].value + corner(2) + x.remainder;
  }

 private:
  SLIM_INLINE bool is_planar() const { return p_.input[0].value == 1 && p_.window[0].value == 1; }
  SLIM_INLINE int64_t corner(int d) const { return position_[d] * p_.stride[d] - p_.padding[d]; }

  const Pooling& p_;
  int64_t inner_, position_[3];
};

// Packs the indices of octets [begin, end), an octet being eight of them.
SLIM_INLINE void pack_octets(const IndexArgs& args, int64_t begin, int64_t end) {
  const Pooling pooling = args.pooling;
  WindowCursor cursor(pooling, begin * 8);
  const int64_t* indices = args.indices;
  uint8_t* out = args.fields + begin * pooling.width;
  uint64_t pending = 0;
  int filled = 0;
  for (int64_t i = begin * 8; i < end * 8; ++i, cursor.advance()) {
    if (i < pooling.count) pending |= uint64_t{cursor.encode(indices[i])} << filled;
    for (filled += pooling.width; filled >= 8; filled -= 8, pending >>= 8) *out++ = pending;
  }
}

SLIM_INLINE void unpack_octets(const IndexArgs& args, int64_t begin, int64_t end) {
  const Pooling pooling = args.pooling;
  WindowCursor cursor(pooling, begin * 8);
  int64_t* indices = args.indices;
  const uint8_t* in = args.fields + begin * pooling.width;
  uint64_t pending = 0;
  int filled = 0;
  for (int64_t i = begin * 8; i < lesser(end * 8, pooling.count); ++i, cursor.advance()) {
    for (; filled < pooling.width; filled += 8) pending |= uint64_t{*in++} << filled;
    indices[i] = cursor.decode(pending & ((1ull << pooling.width) - 1));
    pending >>= pooling.width;
    filled -= pooling.width;
  }
}

}  // namespace slimtorch
