// Compiles the binary kernels for the instruction set that the including file has selected.
#pragma once

#include "binary/cpu_depthwise.h"
#include "binary/cpu_windows.h"

namespace slimtorch::SLIM_TARGET {

constexpr cpu::BinaryKernels binary_kernels{
    [](const PackSignsArgs& args, int64_t begin, int64_t end) {
      with_float(args.dtype, [&](auto t) { pack_signs<decltype(t)>(args, begin, end); });
    },
    [](const cpu::UnpackSignsArgs& args, int64_t begin, int64_t end) {
      (bytes_of(args.dtype) == 4 ? unpack_signs<uint32_t> : unpack_signs<uint16_t>)(args, begin,
                                                                                    end);
    },
    [](const cpu::TransposeArgs& args, int64_t begin, int64_t end) {
      (bytes_of(args.dtype) == 4 ? transpose_pixels<uint32_t>
                                 : transpose_pixels<uint16_t>)(args, begin, end);
    },
    repeat_bits,
    pointwise,
    windowed,
    find_corrections,
    depthwise,
};

}  // namespace slimtorch::SLIM_TARGET
