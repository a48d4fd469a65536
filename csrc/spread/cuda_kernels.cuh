// Channel spreads on the GPU. A block takes 32 channels, one to a lane, and its warps share out
// the samples, so that a thread has few loads and all of them are in flight together.
#pragma once

#include "simd/warp.cuh"

#include "spread/args.h"

namespace slimtorch::cuda {

constexpr int kSpreadWarps = 16;
constexpr int kSpreadThreads = kSpreadWarps * kLanes;
constexpr int kSpreadBytes = 2 * kSpreadThreads * sizeof(float);

template <class T>
__global__ void __launch_bounds__(kSpreadThreads) spread_kernel(const SpreadArgs args) {
  float* sums = reinterpret_cast<float*>(shared_memory());
  float* squares = sums + kSpreadThreads;
  const int64_t channel = int64_t{blockIdx.x} * kLanes + lane_index();
  const auto* x = static_cast<const typename T::Bits*>(args.x) +
                  lesser(channel, args.channels - 1) * args.inner.value;
  const int warp = threadIdx.x / kLanes;
  const F first = widen(T{}, x[args.offset(0)]);
  F sum = 0, square = 0;
  SLIM_UNROLL
  for (int round = 0; round < kSpreadSamples / kSpreadWarps; ++round) {
    const int k = round * kSpreadWarps + warp;
    const F distance = widen(T{}, x[args.offset(k < args.samples() ? k : 0)]) - first;
    sum += distance;
    square += distance * distance;
  }
  sums[threadIdx.x] = sum;
  squares[threadIdx.x] = square;
  __syncthreads();
  if (warp != 0 || channel >= args.channels) return;
  for (int other = 1; other < kSpreadWarps; ++other) {
    sum += sums[other * kLanes + threadIdx.x];
    square += squares[other * kLanes + threadIdx.x];
  }
  args.finish(channel, sum, square);
}

}  // namespace slimtorch::cuda
