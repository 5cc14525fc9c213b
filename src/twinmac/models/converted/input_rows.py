"""The tensor `inputs`: each token's input row in 8 bits, where layers have embeddings of their own.

It can be larger than the board's memory, and a text reads little of it. So each row has a checksum
of its own, and is checked when it is read.

    value[token, i] = byte[token, i] · scale[token, i // 64] · column_scale[i]
"""

import zlib
from typing import Any

import numpy as np
from numpy.typing import NDArray

from twinmac.models.blocks.block import Floats
from twinmac.spec.layout import BLOCK
from twinmac.spec.numbers import from_bf16, to_bf16


def record_type(length: int) -> np.dtype[Any]:
    groups = length // BLOCK
    return np.dtype([("bytes", "i1", (groups, BLOCK)), ("scales", "<u2", groups), ("crc", "<u4")])


def column_scales(sample: Floats) -> Floats:
    """From some rows. Without them a huge channel would flatten its neighbours."""
    sizes = np.abs(sample).mean(axis=0)
    floor = np.median(sizes[sizes > 0]) / 16 if sizes.any() else 1
    return np.maximum(sizes, floor).astype(np.float32)


def pack_rows(rows: Floats, columns: Floats, first_token: int, seed: int) -> NDArray[Any]:
    records = np.zeros(len(rows), record_type(len(columns)))
    groups = (rows / columns).reshape(records["bytes"].shape)
    records["scales"] = to_bf16(np.abs(groups).max(axis=-1) / 127)
    scales = from_bf16(records["scales"])[..., None]
    records["bytes"] = np.rint(groups / np.where(scales, scales, 1)).clip(-127, 127)
    records["crc"] = [
        _crc(it.tobytes(), token, seed) for token, it in enumerate(records, first_token)
    ]
    return records


def unpack_row(record: bytes, columns: Floats, token: int, seed: int) -> bytes | None:
    """As BF16, unless it is damaged, or is another token's or another file's."""
    kind = record_type(len(columns))
    if len(record) != kind.itemsize:
        return None
    values, scales, crc = np.frombuffer(record, kind)[0]
    if crc != _crc(record, token, seed):
        return None
    return to_bf16((values * from_bf16(scales)[:, None]).ravel() * columns).tobytes()


def _crc(record: bytes, token: int, seed: int) -> int:
    return zlib.crc32(record[:-4], seed ^ token)
