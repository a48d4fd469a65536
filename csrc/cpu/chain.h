// Runs a chain of binary stages on torch's threads, so that its values stay in the caches.
//
// In a large batch each thread takes a few images at a time through the whole chain. In a small one
// the threads share out each pass. A depthwise stage and the pointwise one after it are one pass,
// band by band, and a stage with an identity shortcut overwrites its input.
#pragma once

#include <memory>

#include "binary/cpu_args.h"
#include "binding/binary_arguments.h"
#include "cpu/kernels.h"
#include "cpu/team.h"

namespace slimtorch::cpu {

inline const BinaryKernels& binary_kernels() {
#ifdef __x86_64__
  if (active == &avx512_kernels && __builtin_cpu_supports("avx512vpopcntdq")) return avx512_binary;
  if (active != &portable_kernels) return avx2_binary;
#endif
  return portable_binary;
}

class Chain {
 public:
  static constexpr int64_t kGrain = 16384;    // values that are worth a thread
  static constexpr int64_t kGapBytes = 8192;  // between threads' buffers

  explicit Chain(const ChainArgs& args) : a_(args), value_bytes_(bytes_of(args.dtype)) {
    const Stage& first = a_.stages.front();
    Slot floats = kNowhere, bits = kNowhere;
    (a_.is_packed ? bits : floats) = kInput;
    if (a_.from_planar) floats = take(kFloats, a_.input_bytes);
    if (!a_.is_packed) bits = take(kBits, bits_bytes(first.y.in * first.x.in, first.in_channels));
    entry_floats_ = floats, entry_bits_ = bits;

    const size_t count = a_.stages.size();
    size_t in_place_from = count;
    while (in_place_from > 0 && overwrites(a_.stages[in_place_from - 1])) --in_place_from;
    steps_.reserve(count);
    for (size_t i = 0; i < count; ++i) {
      Step& step = steps_.emplace_back(Step{a_.stages[i]});
      Stage& s = step.stage;
      const bool is_last = i + 1 == count;
      step.is_joined = i > 0 && a_.stages[i - 1].is_depthwise && !s.is_depthwise && s.taps() == 1 &&
                       s.y.keeps_places() && s.x.keeps_places();
      if (!step.is_joined) busy_ = 1 << floats | 1 << bits;
      if (s.is_depthwise && s.in_channels != s.out_channels)
        step.narrow = std::exchange(bits, take(kBits, bits_bytes(s.y.in * s.x.in, s.out_channels)));
      step.in = bits;
      if (s.has_shortcut) step.shortcut = floats;

      const int64_t bytes = s.pixels() * s.out_channels * value_bytes_;
      if (s.cuts || !(is_last || s.has_shortcut || a_.stages[i + 1].has_shortcut))
        floats = kNowhere;
      else if (i + 1 >= in_place_from && !a_.to_planar)
        floats = kOutput;
      else if (!overwrites(s) || floats == kInput)
        floats = take(kFloats, bytes);
      const int64_t sign_bytes = bits_bytes(s.pixels(), s.out_channels);
      bits = !is_last ? take(kBits, sign_bytes) : s.cuts ? kOutput : kNowhere;
      step.out = floats, step.bits = bits;

      const int64_t words = words_of(s.out_channels);
      if (s.is_depthwise) s.weight = cyclic(s.weight, s.fan_in, words);
      if (s.cuts) s.cuts = cyclic(s.cuts, s.planes + 1, words);
      if (!s.is_depthwise && (s.y.is_padded() || s.x.is_padded())) {
        uint32_t* corrections = copies_.emplace_back(new uint32_t[s.taps() * s.out_channels]).get();
        kernels_.find_corrections(s, corrections);
        s.corrections = corrections;
      }
      scratch_words_ = std::max(scratch_words_, scratch_words(s));
      values_ += s.pixels() * std::max(s.in_channels, s.out_channels) *
                 (s.is_depthwise ? 1 : ceil_div(s.taps(), 2));
    }
  }

  void run(const Tensor& peer) const {
    const int64_t worthwhile = ceil_div(a_.images * values_, kGrain * steps_.size());
    const int64_t threads = std::min<int64_t>(torch::stable::get_num_threads(), worthwhile);
    const bool by_image = a_.images % threads == 0 || a_.images >= 4 * threads;
    int64_t image_bytes = 0;
    for (int64_t bytes : slot_bytes_) image_bytes += bytes;
    const int64_t cached = kCacheBytes / (image_bytes + a_.input_bytes + a_.output_bytes);
    const int64_t chunk =
        by_image ? std::clamp<int64_t>(cached, 1, ceil_div(a_.images, threads)) : a_.images;
    // Each thread has its kernels' scratch, and the buffers of its own chunk or of the shared one.
    // Pages lie between them, or one core's prefetcher would take lines that another is writing.
    const int64_t scratch_bytes = ceil_div(4 * scratch_words_, 64) * 64 + kGapBytes;
    const int64_t chunk_bytes = chunk * image_bytes + kGapBytes;
    const Tensor memory = torch::stable::new_empty(
        peer, {threads * scratch_bytes + (by_image ? threads : 1) * chunk_bytes}, ScalarType::Byte);
    char* const scratches = writable<char>(memory);
    char* const buffers = scratches + threads * scratch_bytes;
    Team team(by_image ? 0 : threads);

    torch::stable::parallel_for(0, threads, 1, [&](int64_t begin, int64_t end) {
      for (int64_t own = begin; own < end; ++own) {
        auto* scratch = reinterpret_cast<uint32_t*>(scratches + own * scratch_bytes);
        if (!by_image) {
          int64_t passes = 0;
          run_images(0, chunk, buffers, scratch, [&](int64_t count, auto body) {
            team.share(passes++, own, [&](int64_t slice) {
              body(count * slice / threads, count * (slice + 1) / threads);
            });
          });
          continue;
        }
        const int64_t stop = a_.images * (own + 1) / threads;
        for (int64_t first = a_.images * own / threads; first < stop; first += chunk)
          run_images(first, std::min(chunk, stop - first), buffers + own * chunk_bytes, scratch,
                     [](int64_t count, auto body) { body(0, count); });
      }
    });
  }

 private:
  static constexpr int64_t kCacheBytes = 256 << 10;
  static constexpr int64_t kBandValues = 8192, kBandPixels = 64;
  // A pass reads one buffer of floats and one of bits, and fills up to two and three more.
  enum Slot { kFloats = 0, kBits = 3, kInput = 7, kOutput, kNowhere };

  struct Step {
    Stage stage;
    bool is_joined;          // to the step before it, in one pass
    Slot narrow = kNowhere;  // the bits before they are repeated for a multiplier
    Slot in, shortcut = kNowhere, out, bits;
  };

  static bool overwrites(const Stage& s) { return s.has_shortcut && s.shortcut_is_identity(); }
  static int64_t bits_bytes(int64_t pixels, int64_t channels) {
    return 4 * pixels * words_of(channels);
  }

  Slot take(int slot, int64_t bytes) {
    while (busy_ >> slot & 1) ++slot;
    busy_ |= 1 << slot;
    slot_bytes_[slot] = std::max(slot_bytes_[slot], ceil_div(bytes, 64) * 64);
    return Slot(slot);
  }

  // A copy of `rows` rows of words, in which each runs on cyclically.
  const uint32_t* cyclic(const uint32_t* from, int64_t rows, int64_t words) {
    uint32_t* copy = copies_.emplace_back(new uint32_t[rows * (words + kSlack)]).get();
    for (uint32_t* to = copy; rows--; from += words, to += words + kSlack) {
      std::copy_n(from, words, to);
      for (int i = 0; i < kSlack; ++i) to[words + i] = to[i];
    }
    return copy;
  }

  // share(count, body) has body(begin, end) cover `count` units, on this thread or on all.
  template <class Share>
  void run_images(int64_t first, int64_t images, char* memory, uint32_t* scratch,
                  Share share) const {
    char* slots[kNowhere + 1] = {};
    for (int slot = 0; slot < kInput; memory += images * slot_bytes_[slot++]) slots[slot] = memory;
    slots[kInput] = const_cast<char*>(static_cast<const char*>(a_.x)) + first * a_.input_bytes;
    slots[kOutput] = static_cast<char*>(a_.out) + first * a_.output_bytes;
    const auto floats = [&](Slot slot) { return slots[slot]; };
    const auto bits = [&](Slot slot) { return reinterpret_cast<uint32_t*>(slots[slot]); };
    const auto bind = [&](const Step& s) {
      return StageArgs{s.stage,       a_.dtype,    bits(s.in), floats(s.shortcut),
                       floats(s.out), bits(s.bits)};
    };
    const auto mix = [&](const StageArgs& s, int64_t begin, int64_t end) {
      (s.is_pointwise ? kernels_.pointwise : kernels_.windowed)(s, scratch, begin, end);
    };
    // Calls body(begin, end) on bands of `count` units of `pixels` pixels each.
    const auto pass = [&](int64_t count, int64_t pixels, int64_t channels, auto body) {
      const int64_t band = ceil_div(std::max(kBandPixels, kBandValues / channels), pixels);
      share(count, [&](int64_t begin, int64_t end) {
        for (int64_t stop; begin < end; begin = stop)
          body(begin, stop = end - begin < band + band / 2 ? end : begin + band);
      });
    };

    if (!a_.is_packed) {
      const Stage& s = a_.stages.front();
      const TransposeArgs moved{a_.input_dtype, s.in_channels, s.y.in * s.x.in,
                                false,          slots[kInput], floats(entry_floats_)};
      const PackSignsArgs packed{a_.input_dtype, s.in_channels, floats(entry_floats_),
                                 a_.threshold,   nullptr,       bits(entry_bits_)};
      pass(images * moved.pixels, 1, s.in_channels, [&](int64_t begin, int64_t end) {
        if (a_.from_planar) kernels_.transpose(moved, begin, end);
        kernels_.pack(packed, begin, end);
      });
    }
    for (size_t i = 0; i < steps_.size(); ++i) {
      const Step& step = steps_[i];
      const StageArgs s = bind(step);
      if (step.narrow != kNowhere) {
        const RepeatArgs args{s.in_channels, s.out_channels, bits(step.narrow), bits(step.in)};
        pass(images * s.y.in * s.x.in, 1, s.out_channels,
             [&](int64_t begin, int64_t end) { kernels_.repeat(args, begin, end); });
      }
      if (!s.is_depthwise) {
        pass(images * s.pixels(), 1, std::max(s.in_channels, s.out_channels),
             [&](int64_t begin, int64_t end) { mix(s, begin, end); });
        continue;
      }
      const bool has_next = i + 1 < steps_.size() && steps_[i + 1].is_joined;
      const StageArgs next = has_next ? bind(steps_[++i]) : s;
      pass(images * s.y.out, s.x.out, std::max(s.out_channels, next.out_channels),
           [&](int64_t begin, int64_t end) {
             kernels_.depthwise(s, scratch, begin, end);
             if (has_next) mix(next, begin * s.x.out, end * s.x.out);
           });
    }
    if (a_.to_planar) {
      const Stage& s = a_.stages.back();
      const TransposeArgs moved{
          a_.dtype, s.out_channels, s.pixels(), true, floats(steps_.back().out), slots[kOutput]};
      pass(images * moved.pixels, 1, s.out_channels,
           [&](int64_t begin, int64_t end) { kernels_.transpose(moved, begin, end); });
    }
  }

  const ChainArgs& a_;
  const BinaryKernels& kernels_ = binary_kernels();
  const int64_t value_bytes_;
  std::vector<Step> steps_;
  std::vector<std::unique_ptr<uint32_t[]>> copies_;
  Slot entry_floats_, entry_bits_;
  int64_t slot_bytes_[kInput] = {}, scratch_words_ = 0, values_ = 0;
  unsigned busy_ = 0;
};

}  // namespace slimtorch::cpu
