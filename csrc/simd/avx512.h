// The part of lanes.h that takes AVX-512 instructions by name.
#pragma once

SLIM_LANE F minimum(F a, F b) { return _mm512_min_ps(a, b); }
SLIM_LANE F maximum(F a, F b) { return _mm512_max_ps(a, b); }
SLIM_LANE F square_root(F x) { return _mm512_sqrt_ps(x); }
SLIM_LANE F fused(F a, F b, F c) { return _mm512_fmadd_ps(a, b, c); }
SLIM_LANE uint32_t ballot(Mask m) { return _mm512_movepi32_mask((__m512i)m); }

SLIM_LANE F widen(Float16, U bits) { return _mm512_cvtph_ps(_mm512_cvtepi32_epi16((__m512i)bits)); }
SLIM_LANE U narrow(Float16, F x) {
  return (U)_mm512_cvtepu16_epi32(_mm512_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT));
}

SLIM_LANE U load(const uint16_t* p) { return (U)_mm512_cvtepu16_epi32(_mm256_loadu_epi16(p)); }
SLIM_LANE U load(const uint8_t* p) { return (U)_mm512_cvtepu8_epi32(_mm_loadu_epi8(p)); }
SLIM_LANE void store(uint16_t* p, U x) {
  _mm256_storeu_epi16(p, _mm512_cvtepi32_epi16((__m512i)x));
}
SLIM_LANE void store(uint8_t* p, U x) { _mm_storeu_epi8(p, _mm512_cvtepi32_epi8((__m512i)x)); }

SLIM_LANE F load_first(const float* p, int count) {
  return _mm512_maskz_loadu_ps((1u << count) - 1, p);
}

SLIM_LANE void stream(uint32_t* p, U x) { _mm512_stream_si512((__m512i*)p, (__m512i)x); }

template <class Bits>
SLIM_LANE void load_some(U& x, const Bits* p, int first, int count) {
  const __mmask16 m = ((1u << count) - 1) << first;
  if constexpr (sizeof(Bits) == 4)
    x = (U)_mm512_mask_loadu_epi32((__m512i)x, m, p - first);
  else if constexpr (sizeof(Bits) == 2)
    x = (U)_mm512_mask_cvtepu16_epi32((__m512i)x, m, _mm256_maskz_loadu_epi16(m, p - first));
  else
    x = (U)_mm512_mask_cvtepu8_epi32((__m512i)x, m, _mm_maskz_loadu_epi8(m, p - first));
}

template <class Bits>
SLIM_LANE void store_some(Bits* p, const U& x, int first, int count) {
  const __mmask16 m = ((1u << count) - 1) << first;
  if constexpr (sizeof(Bits) == 4)
    _mm512_mask_storeu_epi32(p - first, m, (__m512i)x);
  else if constexpr (sizeof(Bits) == 2)
    _mm256_mask_storeu_epi16(p - first, m, _mm512_cvtepi32_epi16((__m512i)x));
  else
    _mm_mask_storeu_epi8(p - first, m, _mm512_cvtepi32_epi8((__m512i)x));
}
