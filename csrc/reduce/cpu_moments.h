// Each channel's first two moments, in one pass and in double precision. A lane holds a channel
// where those are innermost, and otherwise a position.
#pragma once

#include "reduce/args.h"
#include "simd/partial.h"

namespace slimtorch::SLIM_TARGET {

class Moments {
 public:
  SLIM_LANE explicit Moments(F pivot) { split(pivot, pivot_); }

  SLIM_LANE void add(F x) {
    Doubles halves[2];
    split(x, halves);
    SLIM_UNROLL
    for (int h = 0; h < 2; ++h) {
      const Doubles distance = halves[h] - pivot_[h];
      sums_[h] += distance, squares_[h] += distance * distance;
    }
  }

  // Each of the first `lanes` to its own channel.
  SLIM_LANE void add_apart(double* sums, double* squares, int lanes) const {
    const Doubles own[2][2] = {{sums_[0], sums_[1]}, {squares_[0], squares_[1]}};
    double flat[2][kLanes];
    std::memcpy(flat, own, sizeof flat);
    for (int l = 0; l < lanes; ++l) sums[l] += flat[0][l], squares[l] += flat[1][l];
  }

  SLIM_LANE void add_together(double& sum, double& square) const {
    const Doubles sums = sums_[0] + sums_[1], squares = squares_[0] + squares_[1];
    SLIM_UNROLL
    for (int l = 0; l < kLanes / 2; ++l) sum += sums[l], square += squares[l];
  }

 private:
  typedef double Doubles __attribute__((vector_size(4 * kLanes)));

  static SLIM_LANE void split(F x, Doubles (&halves)[2]) {
    typedef double Wide __attribute__((vector_size(8 * kLanes)));
    const Wide wide = __builtin_convertvector(x, Wide);
    std::memcpy(halves, &wide, sizeof wide);
  }

  Doubles pivot_[2], sums_[2] = {}, squares_[2] = {};
};

// Takes positions [begin, end), in bands of as many rows as the prefetcher can follow.
template <class T>
void sum_moments(const MomentArgs& args, int64_t begin, int64_t end) {
  const MomentArgs a = args;
  const auto* x = static_cast<const typename T::Bits*>(a.x);
  const int64_t inner = a.inner.value;
  const int64_t rows = a.channels * inner > 512 ? 16 : 64;
  for (int64_t stop; begin < end; begin = stop) {
    stop = lesser(begin + rows * inner, end);
    if (inner == 1) {
      each_vector(0, a.channels, [&](int64_t c, auto lanes) SLIM_INLINED {
        Moments moments(widen(T{}, load(x + c, lanes)));
        for (int64_t p = begin; p < stop; ++p)
          moments.add(widen(T{}, load(x + p * a.channels + c, lanes)));
        moments.add_apart(a.sums + c, a.squares + c, lanes);
      });
      continue;
    }
    const Division start = a.inner.divide(begin);
    for (int64_t c = 0; c < a.channels; ++c) {
      const U pivot = splat(uint32_t{x[c * inner]});
      Moments moments(widen(T{}, pivot));
      const auto* run = x + (start.quotient * a.channels + c) * inner;
      for (int64_t i = start.remainder, rest = i + stop - begin; rest > 0;
           i = 0, rest -= inner, run += a.channels * inner) {
        const int64_t length = lesser(rest, inner);
        for (; i + kLanes <= length; i += kLanes) moments.add(widen(T{}, load(run + i)));
        if (i == length) continue;
        U last = pivot;
        load_some(last, run + i, 0, length - i);
        moments.add(widen(T{}, last));
      }
      moments.add_together(a.sums[c], a.squares[c]);
    }
  }
}

}  // namespace slimtorch::SLIM_TARGET
