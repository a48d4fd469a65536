// slimtorch._C: importing it registers the CPU kernels, and it chooses their instruction set.

// The pybind11 inside torch 2.11 refuses to compile under this macro. No torch header is used here.
#undef TORCH_TARGET_VERSION
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <string>

#include "cpu/kernels.h"

namespace cpu = slimtorch::cpu;

PYBIND11_MODULE(_C, module) {
  module.def("instruction_sets", [] {
    std::vector<std::string> names;
    for (const cpu::Kernels* set : cpu::supported()) names.push_back(set->name);
    return names;
  });
  module.def("instruction_set", [] { return cpu::active->name; });
  module.def("use_instruction_set", [](const std::string& name) {
    for (const cpu::Kernels* set : cpu::supported())
      if (name == set->name) return void(cpu::active = set);
    throw pybind11::value_error("name must be one of instruction_sets(), got '" + name + "'");
  });
}
