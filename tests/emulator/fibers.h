// Runs a CUDA block on the CPU, each thread as a fiber that yields at barriers and warp operations.
#pragma once

#include <sanitizer/common_interface_defs.h>
#include <ucontext.h>

#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <functional>
#include <vector>

namespace emulator {

constexpr int kWarp = 32;

inline void require(bool condition, const char* message) {
  if (condition) return;
  std::fprintf(stderr, "CUDA emulator: %s\n", message);
  std::abort();
}

enum class Stop { kNone, kWarp, kBlock, kExit };

struct Copy {
  void* to;
  const void* from;
  size_t bytes;
};

struct Thread {
  ucontext_t context;
  std::vector<char> stack = std::vector<char>(1 << 16);
  Stop stop;
  const void* site;  // of the warp operation at which it waits
  uint64_t offered;
  std::vector<Copy> copies;  // asynchronous, and not yet waited for
};

class Block {
 public:
  unsigned index, thread;
  char* shared;
  uint64_t exchanged[kWarp];  // what each lane offered to the last warp operation

  // A missing barrier can give the right answer in one order, so `backwards` reverses it.
  void run(int threads, bool backwards, std::function<void()> kernel) {
    kernel_ = std::move(kernel);
    if (threads_.size() < size_t(threads)) threads_.resize(threads);
    for (int t = 0; t < threads; ++t) {
      Thread& fiber = threads_[t];
      getcontext(&fiber.context);
      fiber.context.uc_stack = {fiber.stack.data(), 0, fiber.stack.size()};
      makecontext(&fiber.context, start, 0);
      fiber.context.uc_stack = {};  // or ASan wipes the stack's red zones at every switch
      fiber.stop = Stop::kNone;
    }
    for (bool waiting = true; waiting;) {
      waiting = false;
      for (int w = 0, warps = threads / kWarp; w < warps; ++w)
        waiting |= run_warp(backwards ? warps - 1 - w : w, backwards) == Stop::kBlock;
    }
  }

  Thread& current() { return threads_[thread]; }

  void yield(Stop stop, const void* site = nullptr, uint64_t offered = 0) {
    Thread& fiber = current();
    fiber.stop = stop;
    fiber.site = site;
    fiber.offered = offered;
    void* fake_stack = nullptr;
    __sanitizer_start_switch_fiber(stop == Stop::kExit ? nullptr : &fake_stack, host_stack_,
                                   host_size_);
    swapcontext(&fiber.context, &host_);
    __sanitizer_finish_switch_fiber(fake_stack, &host_stack_, &host_size_);
  }

 private:
  static void start();

  // Runs a warp up to the next block barrier, or to its end.
  Stop run_warp(int warp, bool backwards) {
    Thread* lanes = &threads_[warp * kWarp];
    for (;;) {
      for (int l = 0; l < kWarp; ++l) resume(warp * kWarp + (backwards ? kWarp - 1 - l : l));
      for (int l = 0; l < kWarp; ++l) {
        require(lanes[l].stop == lanes[0].stop && lanes[l].site == lanes[0].site,
                "the lanes of a warp did not all reach one warp operation or barrier");
        exchanged[l] = lanes[l].offered;
      }
      if (lanes[0].stop != Stop::kWarp) return lanes[0].stop;
    }
  }

  void resume(int t) {
    Thread& fiber = threads_[thread = t];
    if (fiber.stop == Stop::kExit) return;
    void* fake_stack = nullptr;
    __sanitizer_start_switch_fiber(&fake_stack, fiber.stack.data(), fiber.stack.size());
    swapcontext(&host_, &fiber.context);
    __sanitizer_finish_switch_fiber(fake_stack, nullptr, nullptr);
  }

  std::function<void()> kernel_;
  std::vector<Thread> threads_;
  ucontext_t host_{};
  const void* host_stack_;
  size_t host_size_;
};

inline Block block;

inline void Block::start() {
  __sanitizer_finish_switch_fiber(nullptr, &block.host_stack_, &block.host_size_);
  block.kernel_();
  require(block.current().copies.empty(), "a thread ended with copies in flight");
  block.yield(Stop::kExit);
}

}  // namespace emulator
