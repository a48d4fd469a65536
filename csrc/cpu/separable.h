// Runs a separable convolution on torch's threads.
//
// Each takes a stretch of the output's pixels. Where those are few, threads share a stretch and
// split its panels, so that each reads only a part of the weights. Contiguous tensors are
// transposed band by band, into and out of buffers that stay in the cache.
#pragma once

#include "cpu/chain.h"
#include "separable/args.h"

namespace slimtorch::cpu {

struct SeparableTensors {
  int64_t images;
  bool from_planar, to_planar;
  const float* in;
  float* out;
};

class Separable {
 public:
  // Fills in `zeros`, `offsets` and a `bias` that is null.
  Separable(const SeparableArgs& args, const SeparableTensors& tensors)
      : a_(args),
        t_(tensors),
        pixels_(t_.images * a_.y.out * a_.x.out),
        zeros_(std::max(a_.in_channels, a_.out_channels) + 2 * kPanel) {
    offsets_.reserve(a_.taps());
    for (uint64_t i = 0; i < uint64_t(a_.y.kernel); ++i)
      for (uint64_t j = 0; j < uint64_t(a_.x.kernel); ++j)
        offsets_.push_back((i * a_.y.dilation * a_.x.in + j * a_.x.dilation) * a_.in_channels);
    a_.offsets = offsets_.data();
    a_.zeros = zeros_.data() + (-reinterpret_cast<uintptr_t>(zeros_.data()) % 64) / 4;
    if (!a_.bias) a_.bias = a_.zeros;

    const double work = double(pixels_) * a_.inner_channels * (a_.taps() + a_.out_channels);
    threads_ = std::clamp<double>(work / kGrain, 1, torch::stable::get_num_threads());
    if (!t_.to_planar)
      for (int64_t n = 2; n <= lesser(threads_, panels()); ++n)
        if (threads_ % n == 0 && pixels_ * columns_ < kFewPixels * threads_) columns_ = n;
    tile_ =
        kWindowBlock * std::clamp<int64_t>(kTileFloats / (kWindowBlock * a_.inner_pitch()), 4, 16);
    const int64_t widest = std::max(
        a_.out_channels, a_.in_channels * ceil_div(a_.y.in * a_.x.in, a_.y.out * a_.x.out));
    band_ =
        t_.from_planar || t_.to_planar ? tile_ * ceil_div(kBandFloats, tile_ * widest) : pixels_;
  }

  void run(const Tensor& peer) const {
    int64_t staged = 0;
    for (int64_t own = 0; t_.from_planar && own < threads_; own += columns_)
      each_band(own, [&](int64_t begin, int64_t end) {
        staged = std::max(staged, input_end(end) - input_begin(begin));
      });
    const auto lines = [](int64_t floats) { return ceil_div(floats, 16) * 16; };
    const int64_t in_at = tile_ * a_.inner_pitch(), out_at = in_at + lines(staged * a_.in_channels);
    const int64_t windows_at =
        out_at + lines(t_.to_planar * lesser(band_, pixels_) * a_.out_channels);
    const int64_t floats = windows_at + lines(2 * kWindowBlock * a_.taps()) + Chain::kGapBytes / 4;
    const Tensor memory = torch::stable::new_empty(peer, {threads_ * floats});
    float* const scratches = writable<float>(memory);

    torch::stable::parallel_for(0, threads_, 1, [&](int64_t first, int64_t last) {
      for (int64_t own = first; own < last; ++own) {
        float* const scratch = scratches + own * floats;
        SeparableWork work{};
        work.first_channel = first_channel(own % columns_);
        work.end_channel = first_channel(own % columns_ + 1);
        work.tile = tile_, work.inner = scratch;
        work.windows = reinterpret_cast<const float**>(scratch + windows_at);
        each_band(own, [&](int64_t begin, int64_t end) {
          work.begin = begin, work.end = end;
          work.in = t_.from_planar ? scratch + in_at : t_.in;
          work.out = t_.to_planar ? scratch + out_at : t_.out + begin * a_.out_channels;
          work.reads = upcoming_reads(begin, end), work.writes = upcoming_writes(begin, end);
          if (t_.from_planar) {
            work.skipped = input_begin(begin);
            transpose(false, t_.in, scratch + in_at, work.skipped, input_end(end));
          }
          active->separable(a_, work);
          if (t_.to_planar) transpose(true, work.out, t_.out, begin, end);
        });
      }
    });
  }

 private:
  static constexpr double kGrain = 1 << 19;  // multiplications that are worth a thread
  static constexpr int64_t kFewPixels = 32, kTileFloats = 32 << 10, kBandFloats = 48 << 10;

  int64_t panels() const { return ceil_div(a_.out_channels, kPanel); }
  int64_t first_channel(int64_t column) const {
    return lesser(panels() * column / columns_ * kPanel, a_.out_channels);
  }

  // A band stops with an image if it can.
  int64_t band_end(int64_t begin, int64_t end) const {
    if (begin + band_ >= end) return end;
    const int64_t stop = begin + band_, whole = stop - stop % (a_.y.out * a_.x.out);
    return whole > begin ? whole : stop;
  }

  template <class Body>
  void each_band(int64_t thread, Body body) const {
    const int64_t stretch = thread / columns_, stretches = threads_ / columns_;
    const int64_t end = pixels_ * (stretch + 1) / stretches;
    for (int64_t begin = pixels_ * stretch / stretches, stop; begin < end; begin = stop)
      body(begin, stop = band_end(begin, end));
  }

  // The start of the input row `down` below the top of a pixel's window, kept within its image.
  int64_t input_row(int64_t pixel, int64_t down) const {
    const Axis& y = a_.y;
    const int64_t row = pixel / a_.x.out, wanted = row % y.out * y.stride - y.before + down;
    return (row / y.out * y.in + std::clamp<int64_t>(wanted, 0, y.in)) * a_.x.in;
  }
  int64_t input_begin(int64_t begin) const { return input_row(begin, 0); }
  int64_t input_end(int64_t end) const {
    return input_row(end - 1, (a_.y.kernel - 1) * a_.y.dilation + 1);
  }

  // Pixels [begin, end) of a tensor, near enough for a prefetch. Channels innermost make a
  // `plane` of 1.
  static Upcoming pixels_of(const float* tensor, int64_t channels, int64_t plane, int64_t begin,
                            int64_t end) {
    const int64_t place = begin % plane, run = ceil_div(4 * (end - begin), 64) * 64 + 64;
    const uintptr_t image = reinterpret_cast<uintptr_t>(tensor) + 4 * (begin - place) * channels;
    if (run >= 4 * plane) return {image, 4 * (end - begin) * channels};
    return {image + 4 * place, run * channels, run, 4 * plane};
  }

  // While a band is computed: the next one to transpose, or else the rows a tile further on.
  Upcoming upcoming_reads(int64_t begin, int64_t end) const {
    const int64_t plane = a_.y.in * a_.x.in;
    if (!t_.from_planar) {
      const int64_t first = input_end(begin + tile_ + 1);
      return pixels_of(t_.in, a_.in_channels, 1, first, input_end(end + tile_ + 1));
    }
    if (end == pixels_) return {};
    return pixels_of(t_.in, a_.in_channels, plane, input_begin(end),
                     input_end(band_end(end, pixels_)));
  }

  Upcoming upcoming_writes(int64_t begin, int64_t end) const {
    if (t_.to_planar) return pixels_of(t_.out, a_.out_channels, a_.y.out * a_.x.out, begin, end);
    if (columns_ > 1) return {};
    return pixels_of(t_.out, a_.out_channels, 1, begin + tile_, end + tile_);
  }

  // Between pixels [begin, end) of a contiguous tensor and a buffer that holds only those.
  void transpose(bool is_output, const float* from, float* to, int64_t begin, int64_t end) const {
    const int64_t channels = is_output ? a_.out_channels : a_.in_channels;
    const int64_t plane = is_output ? a_.y.out * a_.x.out : a_.y.in * a_.x.in;
    for (int64_t at = begin, count; at < end; at += count) {
      const int64_t place = at % plane;
      const int64_t planar = (at - place) * channels + place, packed = (at - begin) * channels;
      count = lesser(end - at, plane - place);
      binary_kernels().transpose(
          {Dtype::kFloat32, channels, plane, is_output, from + (is_output ? packed : planar),
           to + (is_output ? planar : packed)},
          0, count);
    }
  }

  SeparableArgs a_;
  const SeparableTensors t_;
  const int64_t pixels_;
  std::vector<float> zeros_;
  std::vector<uint64_t> offsets_;
  int64_t threads_, columns_ = 1;  // of which `columns_` share each stretch
  int64_t tile_, band_;            // in pixels
};

}  // namespace slimtorch::cpu
