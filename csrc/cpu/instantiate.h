// Compiles every CPU kernel for the instruction set that the including file has selected.
#pragma once

#include "simd/lanes.h"

#include "codec/cpu_kernels.h"
#include "codec/cpu_stats.h"
#include "fields/cpu_kernels.h"
#include "fixed/cpu_kernels.h"
#include "reduce/cpu_attention.h"
#include "reduce/cpu_moments.h"
#include "separable/cpu_kernels.h"
#include "spread/cpu_kernels.h"

namespace slimtorch::SLIM_TARGET {

template <class Args>
void runs_kernel(const Args& args, int64_t begin, int64_t end) {
  with_float(args.dtype, [&](auto t) { process_runs<decltype(t)>(args, begin, end); });
}

constexpr cpu::Kernels kernels(const char* name) {
  using Index = int64_t;
  return {
      name,
      [](const EncodeArgs& args, Index begin, Index end) {
        int64_t words = 0;
        with_float(args.codec.dtype,
                   [&](auto t) { words = encode_tiles<decltype(t)>(args, begin, end); });
        return words;
      },
      [](const DecodeArgs& args, Index begin, Index end) {
        with_float(args.codec.dtype, [&](auto t) {
          (args.gradient ? decode_tiles<decltype(t), true>
                         : decode_tiles<decltype(t), false>)(args, begin, end);
        });
      },
      [](const StatsArgs& args, Index begin, Index end) {
        with_float(args.dtype, [&](auto t) { summarise_tiles<decltype(t)>(args, begin, end); });
      },
      [](const StatsGradientArgs& args, Index begin, Index end) {
        with_float(args.dtype, [&](auto t) { share_out_tiles<decltype(t)>(args, begin, end); });
      },
      [](const PackMaskArgs& args, Index begin, Index end) {
        with_float_or_bool(args.dtype,
                           [&](auto t) { pack_mask_words<decltype(t)>(args, begin, end); });
      },
      [](const UnpackMaskArgs& args, Index begin, Index end) {
        with_float_or_bool(args.dtype,
                           [&](auto t) { unpack_mask_words<decltype(t)>(args, begin, end); });
      },
      [](const SpreadArgs& args, Index begin, Index end) {
        with_float(args.dtype, [&](auto t) { spread_channels<decltype(t)>(args, begin, end); });
      },
      runs_kernel<FixedEncodeArgs>,
      runs_kernel<FixedDecodeArgs>,
      runs_kernel<GateArgs>,
      [](const MomentArgs& args, Index begin, Index end) {
        with_float(args.dtype, [&](auto t) { sum_moments<decltype(t)>(args, begin, end); });
      },
      [](const AttentionArgs& args, Index begin, Index end) {
        with_float(args.dtype, [&](auto t) {
          using T = decltype(t);
          (args.power == 2   ? attention_norms<T, 2>
           : args.power == 1 ? attention_norms<T, 1>
                             : attention_norms<T, 0>)(args, begin, end);
        });
      },
      separable,
  };
}

}  // namespace slimtorch::SLIM_TARGET
