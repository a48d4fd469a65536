// Fixed-width fields: a mask at one bit a value, and pooling indices at a few bits each.
// Eight values share `width` bytes, the first value in the lowest bits.
#pragma once

#include "common/dtypes.h"

namespace slimtorch {

// A bit is 0 where x <= low or x >= high. So NaN passes, as it does in the backward of ReLU.
struct PackMaskArgs {
  Dtype dtype;
  const void* x;
  int64_t count;
  float low, high;
  uint8_t* mask;
};

struct UnpackMaskArgs {
  Dtype dtype;
  const uint8_t* mask;
  const void* levels;    // the values of a 0 bit and of a 1 bit
  const void* gradient;  // if given, it takes the place of the second level
  int64_t count;
  void* out;
};

// A max pooling whose indices are a contiguous (outer, depth, height, width, inner) tensor.
struct Pooling {
  int64_t count;
  Divisor inner, output[3], input[3];
  int64_t stride[3], padding[3];
  Divisor window[3];
  int width;  // bits in a field
};

struct IndexArgs {
  Pooling pooling;
  int64_t* indices;
  uint8_t* fields;
};

}  // namespace slimtorch
