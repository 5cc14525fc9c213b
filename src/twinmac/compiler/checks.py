"""Refuse a program that could fault, hang or race, and name the instruction."""

from collections.abc import Mapping
from itertools import combinations, product

import numpy as np
from numpy.typing import NDArray

from twinmac.compiler.footprints import DDR_SLOTS, PLACE_NAMES, SLOTS, Footprints, Integers
from twinmac.errors import TwinmacError
from twinmac.spec.config import Hardware
from twinmac.spec.instruction import NO_UNIT, WAITED_FOR, WAITS, Access, Unit
from twinmac.spec.isa import FORMATS, SEGMENTS, Opcode
from twinmac.spec.table import Table, by_format, direct_fifo

_READS, _WRITES = SLOTS[Access.READS_L2], SLOTS[Access.WRITES_L2]


def _refuse(
    table: Table, bad: NDArray[np.bool_], cause: str, *slots: int, **values: NDArray
) -> None:
    """`cause` has braces for the names of `slots`, and for `values`."""
    if bad.any():
        index = int(bad.argmax())
        opcode = Opcode(table["opcode"][index])
        names = (PLACE_NAMES[FORMATS[opcode]][slot] for slot in slots)
        cause = cause.format(*names, **{name: value[index] for name, value in values.items()})
        raise TwinmacError(f"instruction {index} ({opcode.name}): {cause}")


def check_instructions(table: Table, hardware: Hardware) -> Footprints:
    """Everything but order and DDR bounds. Returns the footprints, now known to make sense."""
    _check_fields(table, hardware)
    places = Footprints(table)
    for slot in _READS + _WRITES:
        outside = places.end[slot] > hardware.memory.l2_words
        _refuse(table, outside, "its {} would pass the end of L2", slot)
    _check_overlap(table, places)
    return places


def _check_fields(table: Table, hardware: Hardware) -> None:
    for form, indices, fields in by_format(table, **hardware.limits):
        faults: list[tuple[NDArray[np.bool_], str, str]] = []
        for field in form.offsets:
            if field.limits or field.names or field.multiple > 1:
                (low, high), value = field.valid, getattr(fields, field.name)
                faults.append(
                    ((value < low) | (value > high), field.name, f"is outside {low}…{high}")
                )
                faults.append(
                    (value % field.multiple != 0, field.name, f"is no multiple of {field.multiple}")
                )
        for rule in form.rules:
            applies = np.isin(fields.opcode, rule.opcodes) if rule.opcodes else True
            faults.append((applies & ~rule.holds(fields), "", rule.text.format(**hardware.limits)))
        for bad, name, cause in faults:
            if bad.any():
                index = indices[bad.argmax()]
                cause = f"{name} = {table[index][name]} {cause}" if name else cause
                _refuse(table, np.arange(len(table)) == index, cause)


def _check_overlap(table: Table, places: Footprints) -> None:
    """Results may overlap nothing, but a vector operation may work exactly in place."""
    start, end, size = places.start, places.end, places.size
    strides = places.strides * (places.counts > 1)

    def refuse_shared(suspects: NDArray[np.bool_], cause: str, *slots: int) -> None:
        for index in np.flatnonzero(suspects).tolist():
            first, *others = (places.box(slot, index).addresses() for slot in slots)
            shared = np.isin(first, others).any() if others else len(np.unique(first)) < first.size
            suspects[index] = shared
        _refuse(table, suspects, cause, *slots)

    for slot in _WRITES + SLOTS[Access.WRITES_DDR]:
        spans = size[slot] + (places.counts[:, slot] - 1) * strides[:, slot]
        apart = (strides[:, slot] >= size[slot]) | (places.counts[:, slot] == 1)
        nested = (strides[:, slot] >= spans[::-1]) | (places.counts[:, slot] == 1)
        suspects = (size[slot] > 0) & ~(apart.all(axis=0) & nested.any(axis=0))
        refuse_shared(suspects, "the rows of its {} overlap", slot)

    for write, other in [*product(_WRITES, _READS), *combinations(_WRITES, 2)]:
        meet = (start[write] < end[other]) & (start[other] < end[write])
        in_place = (
            (table["unit"] == Unit.VECTOR)
            & (other in _READS)
            & (start[write] == start[other])
            & (size[write] <= size[other])
            & (strides[:, write] == strides[:, other]).all(axis=0)
        )
        refuse_shared(meet & ~in_place, "its {} and {} overlap", write, other)


def check_order(table: Table, required: Integers) -> None:
    """Each instruction waits for at least `required`, and only for what can finish before it."""
    sends, takes = direct_fifo(table)
    sent, taken_next = np.append(0, sends[:-1]), np.append(takes[1:], 0)
    _refuse(table, (sends > 0) & (taken_next == 0), "nothing takes its direct FIFO next")
    _refuse(table, (takes > 0) & (sent == 0), "nothing has just fed the direct FIFO")
    _refuse(table, takes != sent, "it must take one row of {sent} values", sent=sent)

    unit = table["unit"]
    body_ends = (np.flatnonzero(unit == NO_UNIT) + table["body"][unit == NO_UNIT]).tolist()
    ends_body = np.isin(np.arange(len(table)), body_ends)
    _refuse(table, (sends > 0) & ends_body, "it feeds the direct FIFO at the end of a loop")
    for field, other, least in zip(WAITS, WAITED_FOR, required.T, strict=True):
        name, value = field.name, table[field.name].astype(np.int64)
        earlier = np.cumsum(unit == other) - (unit == other)
        if other == Unit.MATRIX:
            earlier -= takes > 0  # The matmul that feeds it cannot finish first.
            _refuse(table, least > earlier, "it conflicts with the matmul that feeds it")
        cause = f"{name} = {{value}} would hang: only {{earlier}} can finish first"
        _refuse(table, value > earlier, cause, value=value, earlier=earlier)
        for own in Unit:  # A unit starts in order, so earlier waits still hold.
            value[unit == own] = np.maximum.accumulate(value[unit == own])
        cause = f"{name} = {{value}} leaves a race: it needs {{least}}"
        _refuse(table, value < least, cause, value=table[name], least=least)


def check_segments(table: Table, places: Footprints, segment_bytes: Mapping[int, int]) -> None:
    segment, end = table["segment"], places.end[DDR_SLOTS].max(axis=0)
    limit = np.array([segment_bytes.get(number, 0) for number in range(SEGMENTS)])[segment]
    cause = "it reaches byte {end} of segment {segment}, which has {limit}"
    _refuse(table, end > limit, cause, end=end, segment=segment, limit=limit)
