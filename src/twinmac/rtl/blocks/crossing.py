"""Crossing from one clock to another."""

from amaranth import Module, Signal, Value


def synchronise(
    m: Module, value: Value, domain: str, name: str, *, reset_less: bool = False
) -> Value:
    """`value` in `domain`, through two flip-flops. At most one bit may change at a time."""
    for number in (1, 2):
        stage = Signal(
            len(value),
            name=f"{name}_synchroniser_{number}",
            reset_less=reset_less,
            attrs={"ASYNC_REG": "TRUE"},
        )
        m.d[domain] += stage.eq(value)
        value = stage
    return value
