// Stands in for the toolkit's header. A copy happens only when it is waited for.
#pragma once

#include <cstring>

#include "fibers.h"

inline void __pipeline_memcpy_async(void* shared, const void* global, size_t bytes) {
  const uintptr_t addresses = uintptr_t(shared) | uintptr_t(global);
  emulator::require(addresses % bytes == 0, "a misaligned asynchronous copy");
  emulator::block.current().copies.push_back({shared, global, bytes});
}

inline void __pipeline_commit() {}

inline void __pipeline_wait_prior(size_t) {
  std::vector<emulator::Copy>& copies = emulator::block.current().copies;
  for (const emulator::Copy& copy : copies) std::memcpy(copy.to, copy.from, copy.bytes);
  copies.clear();
}
