"""How kernels are marked for Numba. Run as a program, it compiles one for `native`.

Kernels allocate nothing, so their machine code needs nothing of Numba's to run.
"""

import importlib
import pickle
import sys
from collections.abc import Callable
from typing import Any

import numba
from llvmlite import binding as llvm

from twinmac.host.native import ENTRY, Kernel, Types, target_machine

Function = Callable[..., Any]
Record = Any
"""A NumPy record, or an array of them. Compiled code reads their fields as attributes."""

_OPTIONS = {"error_model": "numpy", "_nrt": False, "no_rewrites": True}
_OPTIONS |= {"no_cpython_wrapper": True, "no_cfunc_wrapper": True}
kernel: Callable[[Function], Function] = numba.njit(**_OPTIONS)
inline: Callable[[Function], Function] = numba.njit(**_OPTIONS, forceinline=True)
checked: Callable[[Function], Function] = numba.njit(**_OPTIONS, forceinline=True, boundscheck=True)
float_kernel: Callable[[Function], Function] = numba.njit(**_OPTIONS, fastmath=True)


def compile_kernel(wanted: Kernel, types: Types) -> bytes:
    """Numba translates it, and LLVM optimises it once, as a whole."""
    name = wanted.file.removesuffix(".py").replace("/", ".")
    entry = getattr(importlib.import_module(f"twinmac.{name}"), wanted.function)
    array = numba.types.Array
    entry.compile(
        (*(array(numba.from_dtype(it[0]), it[1], "C") if it else numba.int64 for it in types),)
    )
    (translated,) = entry.overloads.values()
    module = llvm.parse_assembly(translated.library.get_llvm_str())
    for symbol in (*module.functions, *module.global_variables):
        if symbol.name == translated.fndesc.llvm_func_name:
            symbol.name, symbol.linkage = ENTRY, "external"
        elif not symbol.is_declaration:
            symbol.linkage = "internal"
    machine = target_machine()
    tuning = llvm.create_pipeline_tuning_options(speed_level=3 if wanted.vectorise else 2)
    tuning.loop_vectorization = tuning.slp_vectorization = tuning.loop_unrolling = wanted.vectorise
    passes = llvm.create_pass_builder(machine, tuning)
    passes.getModulePassManager().run(module, passes)
    return machine.emit_object(module)


if __name__ == "__main__":
    *request, path = pickle.load(sys.stdin.buffer)
    path.write_bytes(compile_kernel(*request))
