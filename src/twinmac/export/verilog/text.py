"""Verilog's identifiers, literals, comments and line breaks."""

import re
import textwrap
import unicodedata
from collections.abc import Iterator, Mapping
from typing import Any

from amaranth import Const

WIDTH = 100
INDENT = "    "

_IDENTIFIER = re.compile(r"[A-Za-z_][A-Za-z0-9_]*")
_KEYWORDS = """
    accept_on alias always always_comb always_ff always_latch and assert assign assume automatic
    before begin bind bins binsof bit bool break buf bufif0 bufif1 byte case casex casez cell
    chandle checker class clocking cmos config const constraint context continue cover covergroup
    coverpoint cross deassign default defparam design disable dist do edge else end endcase
    endchecker endclass endclocking endconfig endfunction endgenerate endgroup endinterface
    endmodule endpackage endprimitive endprogram endproperty endsequence endspecify endtable
    endtask enum event eventually expect export extends extern final first_match for force foreach
    forever fork forkjoin function generate genvar global highz0 highz1 if iff ifnone ignore_bins
    illegal_bins implements implies import incdir include initial inout input inside instance int
    integer interconnect interface intersect join join_any join_none large let liblist library
    local localparam logic longint macromodule mailbox matches medium modport module nand negedge
    nettype new nexttime nmos nor noshowcancelled not notif0 notif1 null or output package packed
    parameter pmos posedge primitive priority process program property protected pull0 pull1
    pulldown pullup pulsestyle_ondetect pulsestyle_onevent pure rand randc randcase randsequence
    rcmos real realtime ref reg reject_on release repeat restrict return rnmos rpmos rtran rtranif0
    rtranif1 s_always s_eventually s_nexttime s_until s_until_with scalared semaphore sequence
    shortint shortreal showcancelled signed small soft solve specify specparam static string strong
    strong0 strong1 struct super supply0 supply1 sync_accept_on sync_reject_on table tagged task
    this throughout time timeprecision timeunit tran tranif0 tranif1 tri tri0 tri1 triand trior
    trireg type typedef union unique unique0 unsigned until until_with untyped use uwire var
    vectored virtual void wait wait_order wand weak weak0 weak1 while wildcard wire with within wor
    wreal xnor xor
"""
KEYWORDS = frozenset(_KEYWORDS.split())
"""SystemVerilog's, since most tools read any file as that, and those of Icarus and Verilator."""

_IN_ASCII = str.maketrans(
    {"×": "x", "·": "*", "−": "-", "Σ": "sum", "√": "sqrt ", "±": "+/-", "≤": "<=", "≥": ">="}
    | {"½": "1/2", "→": "->"}
)
_LITERAL_BITS = 256
_BREAKS_BEFORE = {":": 0, "?": 1, "|": 2, "^": 3, "&": 4, "+": 5, "-": 5}


class Names:
    """The identifiers of one scope."""

    def __init__(self) -> None:
        self._taken: set[str] = set()

    def __contains__(self, name: str) -> bool:
        return name in self._taken

    def claim(self, wanted: str) -> str:
        """A plain identifier: `wanted` if it can be, and with a number if that is taken."""
        name = stem = re.sub(r"[^A-Za-z0-9]+", "_", wanted).strip("_") or "unnamed"
        if name[0].isdigit():
            name = stem = f"_{name}"
        if name in KEYWORDS:
            name += "_"
        number = 1
        while name in self._taken:
            number += 1
            name = f"{stem}_{number}"
        self._taken.add(name)
        return name

    def reserve(self, name: str) -> str:
        """An identifier that others know as exactly `name`."""
        self._taken.add(name)
        return escaped(name)


def is_identifier(text: str) -> bool:
    return bool(_IDENTIFIER.fullmatch(text)) and text not in KEYWORDS


def escaped(name: str) -> str:
    return name if is_identifier(name) else f"\\{re.sub('[^!-~]', '_', name)} "


def bit_range(width: int) -> str:
    """What goes between `wire` and a name."""
    return f"[{width - 1}:0] " if width > 1 else ""


def number(value: int, width: int) -> str:
    if width > _LITERAL_BITS and value >> _LITERAL_BITS:
        high, low = divmod(value, 1 << _LITERAL_BITS)
        return f"{{{number(high, width - _LITERAL_BITS)}, {number(low, _LITERAL_BITS)}}}"
    if width == 1:
        return f"1'b{value}"
    return f"{width}'d{value}" if value < 256 else f"{width}'h{value:x}"


def literal(value: Any) -> str:
    """The value of a parameter or an attribute."""
    if isinstance(value, str):
        plain = (
            chr(it) if 32 <= it < 127 and chr(it) not in '"\\' else f"\\{it:03o}"
            for it in value.encode()
        )
        return f'"{"".join(plain)}"'
    if isinstance(value, float):
        return repr(value)
    if not isinstance(value, Const):
        if abs(value) < 1 << 31:
            return str(int(value))
        value = Const(value)
    bits = value.value & (1 << len(value)) - 1
    return f"{len(value)}'sh{bits:x}" if value.shape().signed else number(bits, len(value))


def attributes(values: Mapping[str, Any]) -> list[str]:
    return [f"(* {escaped(name)} = {literal(value)} *)" for name, value in values.items()]


def comment(text: str) -> list[str]:
    """Any text, in ASCII. After a third slash, no tool takes a line of it for a directive."""
    text = re.sub("[⁰¹²³⁴-⁹⁻]+", r"^\g<0>", text)
    text = unicodedata.normalize("NFKC", text.translate(_IN_ASCII)).translate(_IN_ASCII)
    lines = [re.sub(r"[^ -~]", "?", line.expandtabs()) for line in text.splitlines()]
    parts = (part for line in lines for part in textwrap.wrap(line, WIDTH - 4) or [""])
    return [f"/// {part}".rstrip() for part in parts]


def indented(lines: list[str]) -> list[str]:
    return [INDENT + line if line else line for line in lines]


def with_commas(items: list[str]) -> list[str]:
    return [f"{item}," for item in items[:-1]] + items[-1:]


def wrapped(line: str) -> Iterator[str]:
    """A line of code in lines of `WIDTH`, broken where it is least nested."""
    if len(line) <= WIDTH or '"' in line:
        yield line
        return
    line, _, remark = line.partition("  // ")
    margin = line[: len(line) - len(line.lstrip())]
    if remark:
        yield f"{margin}// {remark}"
    while len(line) > WIDTH:
        depth, breaks = 0, []
        for at, character in enumerate(line[: WIDTH + 1]):
            depth += (character in "([{") - (character in ")]}")
            if character == " " and at > len(margin) + 4 * len(INDENT):
                rank = 0 if line[at - 1] == "," else _BREAKS_BEFORE.get(line[at + 1 : at + 2], 6)
                breaks.append((depth, rank, -at))
        if not breaks:
            break
        at = -min(breaks)[-1]
        yield line[:at]
        line = margin + INDENT + line[at + 1 :]
    yield line
