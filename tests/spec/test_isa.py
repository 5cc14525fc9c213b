from itertools import accumulate, pairwise

import pytest

from twinmac.spec import isa
from twinmac.spec.instruction import DYNAMIC_BYTES, DYNAMIC_OFFSET_BYTES, INSTRUCTION_BYTES
from twinmac.spec.isa import Opcode

each_format = pytest.mark.parametrize(
    "form", dict.fromkeys(isa.FORMATS.values()), ids=lambda form: form.name
)


def test_every_opcode_has_a_format():
    assert set(isa.FORMATS) == set(Opcode)


@each_format
def test_fields_are_aligned_and_do_not_overlap(form):
    spans = [(offset, offset + field.size_bytes) for field, offset in form.offsets.items()]
    assert all(end <= start for (_, end), (start, _) in pairwise(spans))
    assert all(start % (end - start) == 0 for start, end in spans)
    assert spans[-1][1] <= INSTRUCTION_BYTES


@each_format
def test_valid_values_fit_their_fields(form):
    for field in form.offsets:
        low, high = field.valid
        assert 0 <= low <= high < 256**field.size_bytes, field.name


@each_format
def test_each_dynamic_field_is_the_word_that_its_argument_is_added_to(form):
    places = [(form.offsets[field], field.size_bytes) for field in form.dynamic]
    starts = accumulate(DYNAMIC_BYTES, initial=DYNAMIC_OFFSET_BYTES)
    assert places == list(zip(starts, DYNAMIC_BYTES, strict=False))[: len(places)]


def test_an_instruction_is_little_endian_with_zeros_elsewhere():
    code = isa.encode(Opcode.LOAD, segment=5, wait_vector=0x102, ddr_offset=0x40302C0, dest_reg=7)
    expected = "03000500 00000201 00000000 c0020304" + "00" * 20 + "0700"
    assert code == bytes.fromhex(expected).ljust(64, b"\0")
