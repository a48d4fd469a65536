// The element types that kernels accept. Values travel as bit patterns, so NaN payloads survive.
#pragma once

#include "common/base.h"

namespace slimtorch {

enum class Dtype { kFloat32, kBFloat16, kFloat16, kBool };

// Rounding a real number x to the type moves it by at most |x| * kRoundoff + kUnderflow.
struct Float32 {
  using Bits = uint32_t;
  static constexpr uint32_t kBits = 32;
  static constexpr float kRoundoff = 0x1p-23f, kUnderflow = 0.0f, kLargest = 0x1p120f;
};

struct BFloat16 {
  using Bits = uint16_t;
  static constexpr uint32_t kBits = 16;
  static constexpr float kRoundoff = 0x1p-8f + 0x1p-22f, kUnderflow = 0.0f, kLargest = 0x1p120f;
};

struct Float16 {
  using Bits = uint16_t;
  static constexpr uint32_t kBits = 16;
  static constexpr float kRoundoff = 0x1p-11f + 0x1p-22f, kUnderflow = 0x1p-25f, kLargest = 65504;
};

struct Bool {
  using Bits = uint8_t;
};

// Calls `body` with a value of the type that `dtype` names.
template <class Body>
void with_float(Dtype dtype, Body body) {
  if (dtype == Dtype::kFloat32) return body(Float32{});
  if (dtype == Dtype::kBFloat16) return body(BFloat16{});
  body(Float16{});
}

template <class Body>
void with_float_or_bool(Dtype dtype, Body body) {
  dtype == Dtype::kBool ? body(Bool{}) : with_float(dtype, body);
}

}  // namespace slimtorch
