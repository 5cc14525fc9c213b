import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from twinmac.spec.isa import MAX_GROUPS
from twinmac.spec.layout import ceil_div, round_up
from twinmac.spec.numbers import SUM_BITS
from twinmac.spec.weights import INT3, INT4, INT6, INT8, KEYS, VALUES, WEIGHT_FORMATS


def random_matrix(channels, depth):
    rng = np.random.default_rng([channels, depth])
    weights = rng.integers(-8, 8, (channels, depth), np.int8)
    return weights, rng.integers(-128, 128, (channels, ceil_div(depth, 32)), np.int8)


def test_each_weight_and_sub_scale_lies_where_the_layout_says():
    weights, sub_scales = random_matrix(128, 96)
    tiles = INT4.pack(weights, sub_scales)
    assert tiles.shape == (2, 3, INT4.unit_bytes)
    for channel, group in np.ndindex(sub_scales.shape):
        tile, within = tiles[channel // 64, group].tobytes(), channel % 64
        assert tile[within] == int(sub_scales[channel, group]) % 256
        packed = int.from_bytes(tile[64 + 16 * within :][:16], "little")
        nibbles = [(packed >> 4 * k & 15 ^ 8) - 8 for k in range(32)]
        assert nibbles == weights[channel, 32 * group : 32 * group + 32].tolist()


@pytest.mark.parametrize("form", [INT4, KEYS, VALUES], ids=lambda form: form.name)
@given(st.integers(1, 200), st.integers(1, 200))
def test_any_shape_comes_back_padded_with_zeros(form, channels, depth):
    weights, sub_scales = random_matrix(channels, depth)
    if form is not INT4:
        weights, sub_scales = weights * 16 + sub_scales[:, :1] % 8, np.ones_like(sub_scales)
    units = form.pack(weights, sub_scales)
    expected = np.zeros((round_up(channels, 64), round_up(depth, 32)), int)
    expected[:channels, :depth] = weights * sub_scales.repeat(32, axis=1)[:, :depth].astype(int)
    assert (units.size, WEIGHT_FORMATS[form.code]) == (form.size_bytes(channels, depth), form)
    np.testing.assert_array_equal(form.unpack(units), expected)


def test_a_page_of_keys_lies_by_channel_and_one_of_values_by_position():
    weights, ones = random_matrix(64, 32)[0], np.ones((64, 1), np.int8)
    assert KEYS.pack(weights, ones).tobytes() == weights.tobytes()
    assert VALUES.pack(weights, ones).tobytes() == weights.T.tobytes()


@pytest.mark.parametrize(
    ("form", "least"),
    [(INT3, -4), (INT6, -34), (INT8, -136)],
    ids=lambda it: getattr(it, "name", ""),
)
@given(st.integers(1, 200), st.integers(1, 200))
def test_other_widths_count_as_their_share_of_a_nibble(form, least, channels, depth):
    rng = np.random.default_rng([channels, depth])
    weights = least + rng.integers(0, 2**form.bits, (channels, depth))
    sub_scales = 16 * rng.integers(-8, 8, (channels, ceil_div(depth, 32)))
    units = form.pack(weights, sub_scales)
    assert 8 * units.shape[-1] == 64 * 32 * (form.bits + 0.25)
    expected = weights * sub_scales.repeat(32, axis=1)[:, :depth] * 2.0 ** (4 - form.bits)
    spare = (0, -channels % 64), (0, -depth % 32)
    np.testing.assert_array_equal(form.unpack(units), np.pad(expected, spare))


@pytest.mark.parametrize("form", WEIGHT_FORMATS, ids=lambda form: form.name)
def test_no_format_can_overflow_the_sum(form):
    units = np.full((2, 256, form.unit_bytes), np.arange(256, dtype=np.uint8)[:, None])
    units[..., :64] = [[[0x7F]], [[0x80]]]
    largest = int(np.abs(form.unpack(units)).max())
    assert largest * 128 * 2**7 * 32 * MAX_GROUPS < 2 ** (SUM_BITS - 1)
