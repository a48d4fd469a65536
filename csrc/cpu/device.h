// Runs the CPU kernels on torch's threads.
#pragma once

#include <sys/mman.h>

#include <numeric>

#include "binding/tensors.h"
#include "cpu/kernels.h"
#include "fields/indices.h"

namespace slimtorch::cpu {

class Device {
 public:
  static constexpr int64_t kGrain = 32768;  // values that are worth a thread

  explicit Device(const Tensor&) {}

  // Each thread fills its own stretch of the scratch buffer; the stretches are then joined.
  Tensor encode(const EncodeArgs& args, const Tensor& scratch, int64_t tile_words, int64_t* words) {
    const int64_t tiles = args.codec.geometry.tiles();
    const int64_t slices = std::min<int64_t>(torch::stable::get_num_threads(),
                                             ceil_div(tiles, grain(args.codec.geometry)));
    const auto first_tile = [&](int64_t slice) { return tiles * slice / slices; };
    prepare(scratch);
    std::vector<int64_t> starts(slices + 1);
    each_slice(slices, [&](int64_t slice) {
      EncodeArgs own = args;
      own.data += first_tile(slice) * tile_words;
      starts[slice + 1] = active->encode(own, first_tile(slice), first_tile(slice + 1));
    });
    std::partial_sum(starts.begin(), starts.end(), starts.begin());
    *words = starts.back();

    Tensor joined = torch::stable::new_empty(scratch, {*words + kPaddingWords});
    prepare(joined);
    uint32_t* data = writable<uint32_t>(joined);
    data[*words] = 0;
    each_slice(slices, [&](int64_t slice) {
      std::copy_n(args.data + first_tile(slice) * tile_words, starts[slice + 1] - starts[slice],
                  data + starts[slice]);
      for (int64_t t = first_tile(slice); t < first_tile(slice + 1); ++t)
        args.table[t].start += starts[slice];
    });
    return joined;
  }

  void decode(const DecodeArgs& args) { run_tiles(active->decode, args, args.codec.geometry); }
  void summarise(const StatsArgs& args) { run_tiles(active->summarise, args, args.geometry); }
  void share_out(const StatsGradientArgs& args) {
    run_tiles(active->share_out, args, args.geometry);
  }
  void pack_mask(const PackMaskArgs& args) {
    run(active->pack_mask, args, ceil_div(args.count, 32), kGrain / 32);
  }
  void unpack_mask(const UnpackMaskArgs& args) {
    run(active->unpack_mask, args, ceil_div(args.count, 32), kGrain / 32);
  }
  void pack_indices(const IndexArgs& args) {
    run(pack_octets, args, ceil_div(args.pooling.count, 8), kGrain / 32);
  }
  void unpack_indices(const IndexArgs& args) {
    run(unpack_octets, args, ceil_div(args.pooling.count, 8), kGrain / 32);
  }
  void spread(const SpreadArgs& args) { run(active->spread, args, ceil_div(args.channels, 32), 2); }

  void encode_fixed(const FixedEncodeArgs& args) {
    run_tiles(active->encode_fixed, args, args.geometry);
  }
  void decode_fixed(const FixedDecodeArgs& args) {
    run_tiles(active->decode_fixed, args, args.geometry);
  }
  void apply_gate(const GateArgs& args) { run_tiles(active->apply_gate, args, args.geometry); }

  // Asks for huge pages under a tensor that is about to be written. Faulting fresh memory in by
  // 4 KB pages takes several times longer than the kernels that fill it.
  void prepare(const Tensor& t) {
    constexpr uintptr_t kHugePage = 2 << 20;
    const auto start = reinterpret_cast<uintptr_t>(t.data_ptr());
    const uintptr_t first = (start + kHugePage - 1) & ~(kHugePage - 1);
    const uintptr_t last = (start + t.numel() * t.element_size()) & ~(kHugePage - 1);
    if (first < last) madvise(reinterpret_cast<void*>(first), last - first, MADV_HUGEPAGE);
  }

  template <class Body>
  static void each_slice(int64_t slices, const Body& body) {
    torch::stable::parallel_for(0, slices, 1, [&](int64_t begin, int64_t end) {
      for (int64_t slice = begin; slice < end; ++slice) body(slice);
    });
  }

 private:
  static int64_t grain(const Geometry& geometry) {
    return kGrain / (kTileGroups * std::max(geometry.size, 16));
  }

  template <class Args>
  static void run(void (*kernel)(const Args&, int64_t, int64_t), const Args& args, int64_t count,
                  int64_t grain) {
    torch::stable::parallel_for(0, count, grain,
                                [&](int64_t begin, int64_t end) { kernel(args, begin, end); });
  }

  template <class Args>
  static void run_tiles(void (*kernel)(const Args&, int64_t, int64_t), const Args& args,
                        const Geometry& geometry) {
    run(kernel, args, geometry.tiles(), grain(geometry));
  }
};

}  // namespace slimtorch::cpu
