"""Compiles a Triton kernel for sm_90 with no GPU, in a process that does not interpret."""

import importlib
import json
import os
import subprocess
import sys


def compile_for_sm90(module, kernel, variants):
    """Each variant's `ptx` and `sass`.

    A variant is (types, constants, options): Triton's type of each run-time argument, with ":16"
    after those that are multiples of 16; the constexpr values; and options such as `num_warps`.
    """
    env = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, __file__, module, kernel, json.dumps(variants)]
    return json.loads(subprocess.check_output(command, env=env, text=True))


def _compiled(function, types, constants, options):
    import triton
    from triton.backends.compiler import GPUTarget

    names = function.arg_names
    signature = {name: types.get(name, "constexpr").removesuffix(":16") for name in names}
    aligned = [name for name, kind in types.items() if kind.endswith(":16")]
    attributes = {(names.index(name),): [["tt.divisibility", 16]] for name in aligned}
    constants = {k: tuple(v) if isinstance(v, list) else v for k, v in constants.items()}
    source = triton.compiler.ASTSource(function, signature, constants, attributes)
    code = triton.compile(source, GPUTarget("cuda", 90, 32), options).asm
    return {"ptx": code["ptx"], "sass": code["sass"]}


if __name__ == "__main__":
    function = getattr(importlib.import_module(sys.argv[1]), sys.argv[2])
    print(json.dumps([_compiled(function, *variant) for variant in json.loads(sys.argv[3])]))
