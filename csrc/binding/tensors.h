// Checks on the tensors that reach an op, through LibTorch's stable ABI.
#pragma once

#include <torch/csrc/stable/library.h>
#include <torch/csrc/stable/ops.h>
#include <torch/csrc/stable/tensor.h>

#include <algorithm>
#include <vector>

#include "common/dtypes.h"

namespace slimtorch {

using torch::headeronly::ScalarType;
using torch::stable::Tensor;
using Ints = std::vector<int64_t>;

template <class T>
const T* readable(const Tensor& t) {
  return static_cast<const T*>(t.const_data_ptr());
}

template <class T>
T* writable(const Tensor& t) {
  return static_cast<T*>(t.mutable_data_ptr());
}

inline Dtype dtype_of(const char* name, const Tensor& t) {
  const ScalarType type = t.scalar_type();
  if (type == ScalarType::BFloat16) return Dtype::kBFloat16;
  if (type == ScalarType::Half) return Dtype::kFloat16;
  STD_TORCH_CHECK(type == ScalarType::Float, name, " must be float32, bfloat16 or float16, got ",
                  type);
  return Dtype::kFloat32;
}

inline Dtype float_dtype(const char* name, const Tensor& t) {
  STD_TORCH_CHECK(t.is_contiguous(), name, " must be contiguous");
  return dtype_of(name, t);
}

inline Dtype float_or_bool_dtype(const char* name, const Tensor& t) {
  return t.scalar_type() == ScalarType::Bool && t.is_contiguous() ? Dtype::kBool
                                                                  : float_dtype(name, t);
}

inline void check_rank(const char* name, const Tensor& t, int64_t rank) {
  STD_TORCH_CHECK(t.dim() == rank, name, " must have ", rank, " dimensions, got ", t.dim());
}

// `t` is a contiguous buffer of `count` elements of `type`, on the device of `peer`.
inline void check_buffer(const char* name, const Tensor& t, ScalarType type, int64_t count,
                         const Tensor& peer) {
  STD_TORCH_CHECK(t.scalar_type() == type, name, " must have dtype ", type, ", got ",
                  t.scalar_type());
  STD_TORCH_CHECK(t.numel() == count, name, " must have ", count, " elements, got ", t.numel());
  STD_TORCH_CHECK(t.is_contiguous(), name, " must be contiguous");
  STD_TORCH_CHECK(t.device() == peer.device(), name, " must be on the device of the other tensors");
}

inline void check_range(const char* name, int64_t value, int64_t low, int64_t high) {
  STD_TORCH_CHECK(low <= value && value <= high, name, " must be from ", low, " to ", high,
                  ", got ", value);
}

template <class T>
void check_length(const char* name, const std::vector<T>& values, size_t length) {
  STD_TORCH_CHECK(values.size() == length, name, " must have ", length, " entries, got ",
                  values.size());
}

}  // namespace slimtorch
