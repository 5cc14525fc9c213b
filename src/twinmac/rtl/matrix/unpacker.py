"""Turns the pages of the KV cache into tiles."""

from typing import Any

from amaranth import Cat, Const, Module, Mux, Signal, Value
from amaranth.lib import stream
from amaranth.lib.wiring import In, Out

from twinmac.rtl.blocks.choice import choose, local_copy
from twinmac.rtl.blocks.component import Component
from twinmac.rtl.blocks.fifo import Level, lut_memory
from twinmac.rtl.blocks.streams import delay
from twinmac.rtl.interfaces import LINE_BITS, WORD_BITS
from twinmac.spec.layout import BLOCK, GROUP
from twinmac.spec.weights import INT4, KEYS, VALUES, WEIGHT_FORMATS

ROTATE_LATENCY = 3
_CHANNELS_PER_LINE = 4
_BANK_SETS = 8


def unpacker_signature() -> dict[str, Any]:
    """`format` has a bit for each code, and is held until `idle`."""
    return {
        "units": In(stream.Signature(LINE_BITS)),
        "format": In(len(WEIGHT_FORMATS)),
        "tiles": Out(stream.Signature(LINE_BITS, always_ready=True)),
        "room": In(1),
        "idle": Out(1),
    }


def _rotate(m: Module, name: str, word: Value, amount: Value, direction: int) -> Value:
    """`word` turned `amount` bytes left (`direction` 1) or right (−1), `ROTATE_LATENCY` on.

    `amount` comes a clock before `word`.
    """
    for bit in range(0, 2 * ROTATE_LATENCY, 2):
        digit = amount[bit : bit + 2]
        turns = [word.rotate_left(direction * 8 * (n << bit)) for n in range(1 << len(digit))]
        word = choose(m, f"{name}_turn_{bit // 2}", digit, turns)
        amount = delay(m, amount, name=f"{name}_amount_{bit // 2}")
    return word


class Unpacker(Component):
    """A page gives its `hi` tile and then its `lo` tile: keys in 34 clocks, and values in 64.

    Values go into 32 banks of bytes, half a line a clock. Position `j` is first turned by `j`
    bytes, so that a dimension's 32 positions lie in 32 different banks and can be read together.
    Keys are channel by channel already, and come two a clock. The channels gather in a second
    buffer, four to a line, which is read once for each nibble.

    A line leaves `LATENCY` clocks after a clock with `room`.
    """

    FORMATS = KEYS, VALUES
    LATENCY = 2

    def __init__(self) -> None:
        super().__init__(unpacker_signature())

    def elaborate(self, platform: Any) -> Module:
        m = Module()
        # Each buffer has two pages. One level counts pages begun, the other pages complete.
        m.submodules.begun = begun = Level(2)
        m.submodules.whole = whole = Level(2)
        m.submodules.gathering = gathering = Level(2)
        m.submodules.gathered = gathered = Level(2)
        m.d.sync += self.idle.eq(~(self.units.valid | begun.any | gathering.any))
        has_values, channel, ready, begins = self._transpose(m, begun, whole, gathering)

        is_keys = self.format[KEYS.code]
        line = Signal(range(KEYS.lines), name="key_line")
        within = Signal()
        may_take = (within | gathering.room) & delay(
            m, self.units.valid, name="was_offered", reset=True
        )
        has_keys = self.units.valid & is_keys & may_take
        with m.If(has_keys):
            m.d.sync += [line.eq(line + 1), within.eq(~line.all())]
        m.d.comb += [
            self.units.ready.eq(Mux(is_keys, may_take, ready)),
            gathering.push.eq(begins | has_keys & ~within),
        ]
        halves = (self.units.payload.word_select(it, WORD_BITS) for it in range(2))
        channels = [
            choose(m, f"channel_{n}", is_keys, [channel, it]) for n, it in enumerate(halves)
        ]
        self._split(
            m,
            delay(m, has_values | has_keys, name="has_channel", reset=True),
            channels,
            gathering,
            gathered,
        )
        return m

    def _transpose(self, m: Module, begun: Level, whole: Level, gathering: Level) -> list[Value]:
        """Whether there is a channel, that channel, `units.ready`, and whether a page begins."""
        filled = Signal(range(2 * BLOCK))
        half, row, page = filled[0], filled[1:6], filled[6]
        may_fill = filled[:6].any() | begun.room
        fills = self.units.valid & self.format[VALUES.code] & may_fill
        with m.If(fills):
            m.d.sync += filled.eq(filled + 1)
        halves = [self.units.payload[:WORD_BITS], self.units.payload[WORD_BITS:]]
        word = choose(m, "half", half ^ fills, halves)
        turned = _rotate(m, "written", word, row, 1)
        place = delay(m, Cat(row, half, page), ROTATE_LATENCY, name="place")
        places = [local_copy(m, place) for _ in range(_BANK_SETS)]
        writes = delay(m, fills, 1 + ROTATE_LATENCY, name="writes", reset=True)

        taken = Signal(range(2 * BLOCK))
        column = taken[:5]
        takes = whole.any & (taken[:6].any() | gathering.room)
        with m.If(takes):
            m.d.sync += taken.eq(taken + 1)
        m.d.comb += [
            begun.push.eq(fills & ~filled[:6].any()),
            begun.pop.eq(delay(m, whole.pop, name="page_read", reset=True)),
            whole.push.eq(writes & places[0][:6].all()),
            whole.pop.eq(takes & taken[:6].all()),
        ]

        read_bytes = []
        for bank in range(GROUP):
            write, read = lut_memory(m, f"bank_{bank}", 8, 2 * BLOCK)
            position = (bank - column)[:5]
            m.d.comb += [
                write.en.eq(writes),
                write.addr.eq(places[bank * _BANK_SETS // GROUP]),
                write.data.eq(turned.word_select(bank, 8)),
                read.addr.eq(local_copy(m, Cat(position, taken[5:]), f"position_{bank}")),
            ]
            read_bytes.append(delay(m, read.data, name=f"byte_{bank}"))
        channel = _rotate(m, "read", Cat(read_bytes), delay(m, column, name="column"), -1)
        valid = delay(m, takes, 2 + ROTATE_LATENCY, name="has_values", reset=True)
        return [valid, channel, half, takes & ~taken[:6].any()]

    def _split(
        self, m: Module, valid: Value, channels: list[Value], gathering: Level, gathered: Level
    ) -> None:
        count = Signal(range(2 * BLOCK))
        in_pairs = delay(m, self.format[KEYS.code], name="in_pairs")
        count_next = Mux(valid, count + Mux(in_pairs, 2, 1), count)
        m.d.sync += count.eq(count_next)
        reaches = [
            (count[1] == slot // 2) & (in_pairs | (count[0] == slot % 2)) for slot in range(4)
        ]

        line = Signal(range(INT4.lines))
        low = Signal()
        page = Signal()
        gives = gathered.any & self.room
        tile_ends = line == INT4.lines - 1
        with m.If(gives):
            m.d.sync += line.eq(Mux(tile_ends, 0, line + 1))
            with m.If(tile_ends):
                m.d.sync += Cat(low, page).eq(Cat(low, page) + 1)
        m.d.comb += [
            gathered.push.eq(valid & count[2:6].all() & reaches[-1]),
            gathered.pop.eq(gives & tile_ends & low),
            gathering.pop.eq(delay(m, gathered.pop, self.LATENCY, name="page_given", reset=True)),
            self.tiles.valid.eq(delay(m, gives, self.LATENCY, name="gave", reset=True)),
        ]

        parts = []
        for slot in range(_CHANNELS_PER_LINE):
            is_low, is_scales = local_copy(m, low), local_copy(m, line == 0, "is_scales")
            write, read = lut_memory(m, f"slot_{slot}", WORD_BITS, 2 * BLOCK // _CHANNELS_PER_LINE)
            m.d.comb += [
                write.en.eq(valid & reaches[slot]),
                write.addr.eq(local_copy(m, count_next[2:7], "write_address")),
                write.data.eq(channels[slot % 2]),
                read.addr.eq(local_copy(m, Cat((line - 1)[:4], page), "read_address")),
            ]
            values = [read.data.word_select(k, 8) for k in range(GROUP)]
            nibbles = Cat(Mux(is_low, x[:4], (x[4:] + x[3])[:4]) for x in values)
            scales = Mux(is_low, *(Const(s, 8).replicate(GROUP // 2) for s in (1, 16)))
            parts.append(delay(m, Mux(is_scales, scales, nibbles), name=f"part_{slot}"))
        m.d.comb += self.tiles.payload.eq(Cat(parts))
