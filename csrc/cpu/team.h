// Lets torch's threads share many short passes within one `parallel_for`, which would cost more
// than such a pass if each had its own.
#pragma once

#include <atomic>
#include <cstdint>
#include <thread>
#include <vector>

namespace slimtorch::cpu {

class Team {
 public:
  explicit Team(int64_t size) : next_(size) {}

  // Every member calls this for each pass in turn. It calls body(slice) for its own slice, and
  // returns once all are done. The slices of a member that is late fall to the others, so no pass
  // depends on all of them running at once.
  template <class Body>
  void share(int64_t pass, int64_t member, Body body) {
    const int64_t size = next_.size();
    const auto attempt = [&](int64_t slice) {
      int64_t expected = pass;
      if (!next_[slice].value.compare_exchange_strong(expected, pass + 1)) return;
      body(slice);
      ++done_.value;
    };
    attempt(member);
    for (int64_t spins = 1; done_.value < (pass + 1) * size; ++spins) {
      if (spins % kPatience) continue;
      for (int64_t slice = 0; slice < size; ++slice) attempt(slice);
      std::this_thread::yield();
    }
  }

 private:
  static constexpr int64_t kPatience = 1 << 15;

  struct alignas(64) Counter {
    std::atomic<int64_t> value{0};
  };

  std::vector<Counter> next_;  // the pass that each slice is to be claimed for
  Counter done_;
};

}  // namespace slimtorch::cpu
