#ifdef __aarch64__
#include <arm_neon.h>
#endif

#include "cpu/kernels.h"

#define SLIM_TARGET portable
#define SLIM_LANES 4
#include "cpu/instantiate.h"

constexpr slimtorch::cpu::Kernels slimtorch::cpu::portable_kernels =
    slimtorch::portable::kernels("portable");
