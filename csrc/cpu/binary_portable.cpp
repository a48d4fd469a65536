#ifdef __ARM_NEON
#include <arm_neon.h>
#endif

#include "binary/cpu_args.h"

#define SLIM_TARGET portable
#define SLIM_LANES 4
#include "binary/cpu_kernels.h"

constexpr slimtorch::cpu::BinaryKernels slimtorch::cpu::portable_binary =
    slimtorch::portable::binary_kernels;
