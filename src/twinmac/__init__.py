"""An open W4A8 LLM accelerator for the Kria KV260.

The functions are imported on first use, so that `twinmac --help` waits for no library.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from twinmac.errors import TwinmacError

if TYPE_CHECKING:
    from twinmac.measure.estimate import estimate
    from twinmac.runtime.matmul import matmul
    from twinmac.runtime.model import load

__all__ = ["TwinmacError", "estimate", "load", "matmul"]

_MODULES = {"estimate": "measure.estimate", "load": "runtime.model", "matmul": "runtime.matmul"}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"twinmac.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
