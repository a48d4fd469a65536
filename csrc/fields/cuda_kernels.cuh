// Masks and pooling indices on the GPU. A thread moves 16 bytes of a mask's values, or an octet of
// indices, so that a warp's accesses are contiguous.
#pragma once

#include "simd/warp.cuh"

#include "fields/indices.h"

namespace slimtorch::cuda {

constexpr int kFieldThreads = 256;

SLIM_LANE int64_t thread_index() { return int64_t{blockIdx.x} * kFieldThreads + threadIdx.x; }

// 16 bytes from value `first` on, of which `left` values exist.
template <class Bits, int kCount = kWidestPiece<Bits>>
SLIM_LANE Piece<Bits, kCount> load_piece(const Bits* x, int64_t first, int64_t left) {
  if (left >= kCount && is_aligned(x, 16))
    return *reinterpret_cast<const Piece<Bits, kCount>*>(x + first);
  Piece<Bits, kCount> piece{};
  SLIM_UNROLL
  for (int k = 0; k < kCount; ++k)
    if (k < left) piece.values[k] = x[first + k];
  return piece;
}

template <class T>
__global__ void __launch_bounds__(kFieldThreads) pack_mask_kernel(const PackMaskArgs args) {
  using Bits = typename T::Bits;
  constexpr int kCount = kWidestPiece<Bits>;
  const int64_t first = thread_index() * kCount, left = args.count - first;
  const auto piece = load_piece(static_cast<const Bits*>(args.x), first, left);
  uint32_t bits = 0;
  SLIM_UNROLL
  for (int k = 0; k < kCount; ++k) {
    const F value = widen(T{}, piece.values[k]);
    bits |= !(value <= args.low || value >= args.high) << k;
  }
  if (left < kCount) bits &= left > 0 ? (1u << left) - 1 : 0;
  if (kCount == 4) bits |= __shfl_down_sync(kAllLanes, bits, 1) << 4;  // two threads share a byte
  if (left > 0 && first % 8 == 0) args.mask[first / 8] = bits;
  if (kCount == 16 && left > 8) args.mask[first / 8 + 1] = bits >> 8;
}

template <class T>
__global__ void __launch_bounds__(kFieldThreads) unpack_mask_kernel(const UnpackMaskArgs args) {
  using Bits = typename T::Bits;
  constexpr int kCount = kWidestPiece<Bits>;
  const int64_t first = thread_index() * kCount, left = args.count - first;
  if (left <= 0) return;
  uint32_t bits = args.mask[first / 8] >> first % 8;
  if (kCount == 16 && left > 8) bits |= args.mask[first / 8 + 1] << 8;
  const Bits off = static_cast<const Bits*>(args.levels)[0],
             on = static_cast<const Bits*>(args.levels)[1];
  Piece<Bits, kCount> piece;
  SLIM_UNROLL
  for (int k = 0; k < kCount; ++k) piece.values[k] = on;
  if (args.gradient) piece = load_piece(static_cast<const Bits*>(args.gradient), first, left);
  SLIM_UNROLL
  for (int k = 0; k < kCount; ++k) piece.values[k] = bits >> k & 1 ? piece.values[k] : off;
  Bits* out = static_cast<Bits*>(args.out);
  if (left >= kCount && is_aligned(out, 16)) {
    *reinterpret_cast<Piece<Bits, kCount>*>(out + first) = piece;
  } else {
    SLIM_UNROLL
    for (int k = 0; k < kCount; ++k)
      if (k < left) out[first + k] = piece.values[k];
  }
}

template <bool kPack>
__global__ void __launch_bounds__(kFieldThreads) indices_kernel(const IndexArgs args) {
  const int64_t octet = thread_index();
  if (octet * 8 >= args.pooling.count) return;
  kPack ? pack_octets(args, octet, octet + 1) : unpack_octets(args, octet, octet + 1);
}

}  // namespace slimtorch::cuda
