// The part of lanes.h that has no operator, for any processor: NEON on Arm, SSE2 on x86-64.
#pragma once

SLIM_LANE F minimum(F a, F b) { return a < b ? a : b; }
SLIM_LANE F maximum(F a, F b) { return a > b ? a : b; }

// a * b + c. Whether the product is rounded differs between processors.
#ifdef __aarch64__
SLIM_LANE F fused(F a, F b, F c) {
  return (F)vfmaq_f32((float32x4_t)c, (float32x4_t)a, (float32x4_t)b);
}
#else
SLIM_LANE F fused(F a, F b, F c) { return a * b + c; }
#endif

// p[0, count), then zeros.
SLIM_LANE F load_first(const float* p, int count) {
  if (count == kLanes) return as_float(load(reinterpret_cast<const uint32_t*>(p)));
  return F{p[0], count > 1 ? p[1] : 0, count > 2 ? p[2] : 0, 0};
}

SLIM_LANE F square_root(F x) {
  for (int l = 0; l < kLanes; ++l) x[l] = __builtin_sqrtf(x[l]);
  return x;
}

SLIM_LANE uint32_t ballot(Mask m) {
  U bits = (U)m & U{1, 2, 4, 8};
  bits |= __builtin_shuffle(bits, U{2, 3, 0, 1});
  return bits[0] | bits[1];
}

SLIM_LANE F widen(Float16, U bits) {
  const U magnitude = bits & 0x7fffu, moved = magnitude << 13;
  const U wide = magnitude < 0x0400u   ? as_uint(to_float(magnitude) * 0x1p-24f)
                 : magnitude < 0x7c00u ? moved + (112u << 23)
                                       : moved | 0x7f800000u;
  return as_float(wide | (bits & 0x8000u) << 16);
}

SLIM_LANE U narrow(Float16, F x) {
  const U magnitude = as_uint(x) & 0x7fffffffu;
  // Adding 0.5 rounds a subnormal to a multiple of 2^-24 and leaves that multiple in the low bits.
  const U subnormal = as_uint(as_float(magnitude) + 0.5f) - as_uint(splat(0.5f));
  const U normal = (magnitude - (112u << 23) + 0xfffu + (magnitude >> 13 & 1u)) >> 13;
  const U half = magnitude < 113u << 23 ? subnormal : normal < 0x7c00u ? normal : splat(0x7c00u);
  return (magnitude > 0x7f800000u ? splat(0x7e00u) : half) | (as_uint(x) >> 16 & 0x8000u);
}
