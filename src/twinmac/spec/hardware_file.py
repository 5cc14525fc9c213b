"""Hardware by the name of a preset, or from a TOML file.

The file's tables and keys are the fields of `Hardware`. What it leaves out is as in `kv260`.
"""

import difflib
import json
import os
from collections.abc import Collection
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import tomli

from twinmac.errors import TwinmacError, require_type
from twinmac.host.text_files import read_text
from twinmac.spec.config import PRESETS, Hardware, require_npu_width

MAX_FILE_BYTES = 65_536

HardwareLike = Hardware | str | Path


def load_hardware(hardware: HardwareLike) -> Hardware:
    if isinstance(hardware, Hardware):
        return hardware
    require_type("hardware", hardware, str | Path, "a preset, a TOML file or a `Hardware`")
    if hardware in PRESETS:
        return PRESETS[str(hardware)]
    path = Path(os.path.expanduser(hardware))
    if not os.path.isfile(path):
        raise TwinmacError(
            f"hardware {str(hardware)!r} is neither a preset ({', '.join(PRESETS)}) nor a file"
        )
    if path.stat().st_size > MAX_FILE_BYTES:
        raise TwinmacError(f"{path} is larger than the limit of {MAX_FILE_BYTES:,} bytes")
    text = read_text(path)
    try:
        return _from_tables(tomli.loads(text))
    except (TwinmacError, tomli.TOMLDecodeError, RecursionError) as error:
        raise TwinmacError(f"{path}: {error}") from None
    except ValueError:
        raise TwinmacError(f"{path}: a number has far too many digits") from None


def _from_tables(tables: dict[str, Any]) -> Hardware:
    if not tables:
        raise TwinmacError("the file sets nothing")
    base = PRESETS["kv260"]
    known = {f"{table}.{key}" for table, keys in asdict(base).items() for key in keys}
    parts = {}
    for table, keys in tables.items():
        if not isinstance(keys, dict):
            raise _unknown("key", table, known)
        if table not in asdict(base):
            raise _unknown("table", table, asdict(base))
        for key in keys:
            if f"{table}.{key}" not in known:
                raise _unknown("key", f"{table}.{key}", known)
        if "width" in keys:
            require_npu_width(keys["width"])
        parts[table] = replace(getattr(base, table), **keys)
    return replace(base, **parts)


def _unknown(kind: str, name: str, known: Collection[str]) -> TwinmacError:
    (nearest,) = difflib.get_close_matches(name.lower(), known, n=1, cutoff=0)
    return TwinmacError(f"there is no {kind} {name!r} (nearest: {nearest})")


def hardware_text(hardware: Hardware) -> str:
    """A file that gives this hardware. JSON writes its kinds of value as TOML does."""
    tables = (
        [f"[{table}]", *(f"{key} = {json.dumps(value)}" for key, value in keys.items())]
        for table, keys in asdict(hardware).items()
    )
    return "\n".join("\n".join(lines) + "\n" for lines in tables)
