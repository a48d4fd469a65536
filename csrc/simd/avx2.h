// The part of lanes.h that takes AVX2, FMA and F16C instructions by name.
#pragma once

SLIM_LANE F minimum(F a, F b) { return _mm256_min_ps(a, b); }
SLIM_LANE F maximum(F a, F b) { return _mm256_max_ps(a, b); }
SLIM_LANE F square_root(F x) { return _mm256_sqrt_ps(x); }
SLIM_LANE F fused(F a, F b, F c) { return _mm256_fmadd_ps(a, b, c); }
SLIM_LANE uint32_t ballot(Mask m) { return _mm256_movemask_ps((__m256)m); }

SLIM_LANE __m128i low_halves(U x) {
  return _mm_packus_epi32(_mm256_castsi256_si128((__m256i)x),
                          _mm256_extracti128_si256((__m256i)x, 1));
}

SLIM_LANE F widen(Float16, U bits) { return _mm256_cvtph_ps(low_halves(bits)); }
SLIM_LANE U narrow(Float16, F x) {
  return (U)_mm256_cvtepu16_epi32(_mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT));
}

SLIM_LANE U load(const uint16_t* p) {
  return (U)_mm256_cvtepu16_epi32(_mm_loadu_si128((const __m128i*)p));
}
SLIM_LANE U load(const uint8_t* p) { return (U)_mm256_cvtepu8_epi32(_mm_loadu_si64(p)); }
SLIM_LANE void store(uint16_t* p, U x) { _mm_storeu_si128((__m128i*)p, low_halves(x)); }

SLIM_LANE F load_first(const float* p, int count) {
  return _mm256_maskload_ps(p, (__m256i)((Mask)lane_index() < count));
}
