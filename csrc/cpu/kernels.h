// The CPU kernels of one instruction set. Each handles a range of its work on the calling thread.
#pragma once

#include <utility>
#include <vector>

#include "codec/args.h"
#include "fields/args.h"
#include "fixed/args.h"
#include "reduce/args.h"
#include "separable/args.h"
#include "spread/args.h"

namespace slimtorch::cpu {

struct Kernels {
  const char* name;
  int64_t (*encode)(const EncodeArgs&, int64_t, int64_t);  // returns the words written
  void (*decode)(const DecodeArgs&, int64_t, int64_t);
  void (*summarise)(const StatsArgs&, int64_t, int64_t);
  void (*share_out)(const StatsGradientArgs&, int64_t, int64_t);
  void (*pack_mask)(const PackMaskArgs&, int64_t, int64_t);
  void (*unpack_mask)(const UnpackMaskArgs&, int64_t, int64_t);
  void (*spread)(const SpreadArgs&, int64_t, int64_t);
  void (*encode_fixed)(const FixedEncodeArgs&, int64_t, int64_t);
  void (*decode_fixed)(const FixedDecodeArgs&, int64_t, int64_t);
  void (*apply_gate)(const GateArgs&, int64_t, int64_t);
  void (*sum_moments)(const MomentArgs&, int64_t, int64_t);
  void (*attention_norms)(const AttentionArgs&, int64_t, int64_t);
  void (*separable)(const SeparableArgs&, const SeparableWork&);
};

extern const Kernels avx512_kernels, avx2_kernels, portable_kernels;

// The sets that this processor runs, fastest first.
inline std::vector<const Kernels*> supported() {
  std::vector<const Kernels*> sets;
#ifdef __x86_64__
  __builtin_cpu_init();
  if (__builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
      __builtin_cpu_supports("avx512vl"))
    sets.push_back(&avx512_kernels);
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") &&
      __builtin_cpu_supports("bmi2"))
    sets.push_back(&avx2_kernels);
#endif
  sets.push_back(&portable_kernels);
  return sets;
}

inline const Kernels* active = supported().front();

}  // namespace slimtorch::cpu
