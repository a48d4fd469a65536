// Counting and spreading the bits of lanes.h's vectors.
//
// `tally` counts the bits in which two operands differ. Up to kMaxTallies of its results may be
// added before `total` makes them one number a lane. `add_where` adds `value` to byte i of a vector
// if bit i from `p` on is set.
#pragma once

#include "simd/lanes.h"

namespace slimtorch::SLIM_TARGET {

typedef uint8_t Bytes __attribute__((vector_size(4 * kLanes)));

#if SLIM_LANES == 16

constexpr int64_t kMaxTallies = INT32_MAX;
SLIM_LANE U operand(U x) { return x; }
SLIM_LANE U tally(U a, U b) { return (U)_mm512_popcnt_epi32((__m512i)(a ^ b)); }
SLIM_LANE U total(U tallies) { return tallies; }

SLIM_LANE Bytes add_where(Bytes x, const uint8_t* p, uint8_t value) {
  __mmask64 bits;
  std::memcpy(&bits, p, sizeof bits);
  return (Bytes)_mm512_mask_add_epi8((__m512i)x, bits, (__m512i)x, _mm512_set1_epi8(value));
}

SLIM_LANE uint32_t below(F a, F b) { return _mm512_cmp_ps_mask(a, b, _CMP_LT_OQ); }
SLIM_LANE uint32_t below(U a, U b) { return _mm512_cmplt_epi32_mask((__m512i)a, (__m512i)b); }

#else

constexpr int64_t kMaxTallies = 31;

#if SLIM_LANES == 8
struct Nibbles {
  U low, high;
};
SLIM_LANE Nibbles operand(U x) { return {x & 0x0f0f0f0fu, x >> 4 & 0x0f0f0f0fu}; }
SLIM_LANE U tally(Nibbles a, Nibbles b) {
  const __m256i ones =
      _mm256_broadcastsi128_si256(_mm_setr_epi8(0, 1, 1, 2, 1, 2, 2, 3, 1, 2, 2, 3, 2, 3, 3, 4));
  return (U)_mm256_shuffle_epi8(ones, (__m256i)(a.low ^ b.low)) +
         (U)_mm256_shuffle_epi8(ones, (__m256i)(a.high ^ b.high));
}
#else
SLIM_LANE U operand(U x) { return x; }
#ifdef __ARM_NEON
SLIM_LANE U tally(U a, U b) { return (U)vcntq_u8((uint8x16_t)(a ^ b)); }
#else
SLIM_LANE U tally(U a, U b) { return byte_popcount(a ^ b); }
#endif
#endif

SLIM_LANE U total(U tallies) {
  const U pairs = (tallies & 0x00ff00ffu) + (tallies >> 8 & 0x00ff00ffu);
  return (pairs & 0xffffu) + (pairs >> 16);
}

SLIM_LANE Bytes add_where(Bytes x, const uint8_t* p, uint8_t value) {
  typedef uint64_t Octets __attribute__((vector_size(4 * kLanes)));
  constexpr uint64_t kEachByte = 0x0101010101010101;
#if SLIM_LANES == 8
  uint32_t word;
  std::memcpy(&word, p, sizeof word);
  const Octets places{0, kEachByte, 2 * kEachByte, 3 * kEachByte};
  const Octets copies = (Octets)_mm256_shuffle_epi8((__m256i)splat(word), (__m256i)places);
#else
  const Octets copies{p[0] * kEachByte, p[1] * kEachByte};
#endif
  const Bytes bit = (Bytes)(Octets{} + 0x8040201008040201);
  return x + ((Bytes)(((Bytes)copies & bit) == bit) & value);
}

SLIM_LANE uint32_t below(F a, F b) { return ballot(a < b); }
SLIM_LANE uint32_t below(U a, U b) { return ballot((Mask)a < (Mask)b); }

#endif

}  // namespace slimtorch::SLIM_TARGET
