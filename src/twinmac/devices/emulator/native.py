"""The interpreter as machine code, compiled once for each host and kept in the user's cache.

Numba's own cache would miss a change to any kernel but the entry, and importing Numba takes longer
than all the rest of a start. So another process compiles, and this one only loads an object file.
"""

import ctypes
import os
import subprocess
import sys
from collections.abc import Callable
from ctypes import c_int64
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import llvmlite
from llvmlite import binding as llvm

from twinmac.errors import TwinmacError
from twinmac.host.cache import cached, source_digest
from twinmac.host.progress import progress

ENTRY = "twinmac_interpret"


class Host(NamedTuple):
    cpu: str
    features: str


def host() -> Host:
    """This machine's processor, or the one that Numba's own variables name."""
    if cpu := os.environ.get("NUMBA_CPU_NAME"):
        return Host(cpu, os.environ.get("NUMBA_CPU_FEATURES", ""))
    try:
        return Host(llvm.get_host_cpu_name(), llvm.get_host_cpu_features().flatten())
    except RuntimeError:  # LLVM cannot list the features on every system
        return Host(llvm.get_host_cpu_name(), "")


def target_machine() -> Any:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    target = llvm.Target.from_triple(llvm.get_process_triple())
    return target.create_target_machine(*host(), opt=2, jit=True)


def _compile(path: Path) -> None:
    command = [sys.executable, "-m", f"{__package__}.kernels", path.name]
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path)),
        "NUMBA_OPT": "0",
        "NUMBA_DISABLE_JIT": "0",
    }
    with progress("Compiling the emulator, once"):
        done = subprocess.run(
            command, cwd=path.parent, env=environment, capture_output=True, text=True
        )
    if done.returncode:
        raise TwinmacError(f"Numba could not compile the emulator:\n{done.stderr.strip()}")


@cache
def _load(target: Host) -> Any:
    name = source_digest(("spec/*.py", "devices/emulator/**/*.py"), target, llvmlite.__version__)
    path = cached("emulator", f"{name}.o", _compile)
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), target_machine())
    engine.add_object_file(str(path))
    engine.finalize_object()
    return engine


def interpreter() -> Callable[[int, int], int]:
    """`kernels.interpreter.interpret`, which runs without Python's lock."""
    # Numba's convention puts the places for a result and for an exception before the arguments.
    place = ctypes.POINTER(c_int64)
    prototype = ctypes.CFUNCTYPE(ctypes.c_int32, place, place, c_int64, c_int64)
    entry = prototype(_load(host()).get_function_address(ENTRY))

    def interpret(machine_address: int, thread: int) -> int:
        result = c_int64()
        entry(result, c_int64(), machine_address, thread)
        return result.value

    return interpret
