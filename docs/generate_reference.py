"""Write isa.md and registers.md from the tables in `twinmac.spec`. Run it with `make docs`."""

import enum
from collections.abc import Iterable
from pathlib import Path

from twinmac.spec import functions, isa, registers
from twinmac.spec.config import Hardware
from twinmac.spec.instruction import ORDERING, Field, Rule, Unit
from twinmac.spec.program import FAULT_MEANINGS

NOTICE = "<!-- Written by generate_reference.py from src/twinmac/spec. Edit the tables there. -->"
UNITS = {unit: unit.name.lower() for unit in Unit}


def table(header: Iterable[str], rows: Iterable[Iterable[object]]) -> str:
    titles = list(header)
    lines = [titles, ["---"] * len(titles), *rows]
    return "\n".join("| " + " | ".join(map(str, line)) + " |" for line in lines)


def page(title: str, module: object, *parts: str) -> str:
    introduction = str(module.__doc__).split("\n\n", 1)[1].strip()
    return "\n\n".join([NOTICE, f"# {title}", introduction, *parts]) + "\n"


def values(field: Field) -> str:
    if field.names:
        return ", ".join(f"`{member.name}` {member.value}" for member in field.names)
    multiple = f"multiple of {field.multiple}" if field.multiple > 1 else ""
    return "{:,}…{:,}".format(*field.limits) if field.limits else multiple


def fields(offsets: Iterable[tuple[Field, int]], dynamic: Iterable[Field] = ()) -> str:
    rows = [
        (at, f.size_bytes, f"`{f.name}`" + " (dynamic)" * (f in dynamic), f.meaning, values(f))
        for f, at in offsets
    ]
    return table(("Byte", "Size", "Field", "Meaning", "Values"), rows)


def word(member: enum.Enum) -> str:
    return member.name.lower()


def rule_line(rule: Rule) -> str:
    names = ", ".join(f"`{isa.Opcode(opcode).name}`" for opcode in rule.opcodes)
    return f"- {f'For {names}: ' if names else ''}{rule.text.format(**Hardware().limits)}"


def isa_page() -> str:
    opcodes = [
        (f"`{op.name}`", f"{op:#04x}", f.name, UNITS.get(f.unit, "none"))
        for op, f in isa.FORMATS.items()
    ]
    parts = [
        "[The number format](number-format.md) defines `rn`, `E`, `rescale` and `align`. An "
        "instruction with a value outside those listed is malformed, and ends the run. "
        "The rules give the limits of `kv260`. `twinmac.spec.interpreter` is the specification.",
        "## Opcodes",
        table(("Name", "Opcode", "Format", "Unit"), opcodes),
        "## Fields of every instruction",
        fields((f, at) for f, at in isa.LOAD.offsets.items() if f in ORDERING or at == 0),
    ]
    for form in isa.ALL_FORMATS:
        own = [(f, at) for f, at in form.offsets.items() if at and f not in ORDERING]
        parts += [f"## The {form.name} format", form.meaning, fields(own, form.dynamic)]
        if form.rules:
            parts += ["Its rules:", "\n".join(map(rule_line, form.rules))]
    operations = [
        (f"`{code.name}`", word(op.function), word(op.role), op.result.name, op.reduction.name)
        for code, op in isa.VECTOR_OPS.items()
    ]
    parts += [
        table(("Operation", "`f`", "`b`", "Result", "Row result"), operations),
        f"{str(functions.__doc__).splitlines()[0]} GELU is the tanh form, `rsqrt` takes the "
        "magnitude, and both it and `recip` give the largest finite value for 0.",
    ]
    return page("Instruction set", isa, *parts)


def registers_page() -> str:
    rows = [
        (
            f"{r.offset:#05x}",
            f"`{r.name}`" + f"[{r.count}]" * (r.count > 1),
            "read" if not r.writable else "write" if r.count > 1 else "read, write",
            r.meaning + f" (at reset {r.initial:,})" * bool(r.initial),
        )
        for r in registers.REGISTERS.values()
    ]
    counters = [(i, f"`{name}`", text) for i, (name, text) in enumerate(registers.COUNTERS.items())]
    faults = [(fault.value, f"`{fault.name}`", text) for fault, text in FAULT_MEANINGS.items()]
    return page(
        "Registers",
        registers,
        table(("Offset", "Register", "Access", "Meaning"), rows),
        "## Counters",
        "Each counts core clocks unless it says otherwise, and wraps at 2³².",
        table(("Index", "Counter", "Counts"), counters),
        "## Faults",
        table(("Value", "Fault", "The instruction stopped because"), faults),
    )


PAGES = {"isa.md": isa_page, "registers.md": registers_page}

if __name__ == "__main__":
    for name, write in PAGES.items():
        Path(__file__).with_name(name).write_text(write(), encoding="utf-8")
