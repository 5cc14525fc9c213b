"""Pipelines that run free, written stage by stage."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from amaranth import Module, Value
from amaranth.lib.wiring import Out

from twinmac.rtl.blocks.streams import delay


class WithReset(NamedTuple):
    """A value whose registers a reset clears, as a valid flag's must be. No others are reset."""

    value: Any


class Pipeline:
    """Named values that move on one stage a clock.

    Reading `pipeline.name` gives that value at the present stage, through as many registers as
    have passed since it was made. So no delay is counted by hand.

    The register of `name` at stage 3 is `name_s3`, after any `prefix` that tells pipelines apart.
    """

    def __init__(self, m: Module, prefix: str = "", /, **inputs: Any) -> None:
        self.m, self.clocks, self._prefix = m, 0, prefix and f"{prefix}_"
        # The delays have a module of their own, so that reading one under `m.If` does not gate it.
        m.submodules += (delays := Module())
        self._delays = delays
        self._values: dict[str, tuple[Any, int]] = {}
        self.put(**inputs)

    def put(self, **values: Any) -> None:
        """Name values of the present stage."""
        self._values |= {name: (value, self.clocks) for name, value in values.items()}

    def wait(self, clocks: int, **results: Any) -> None:
        """Move on by a block's latency, and name its results."""
        self.clocks += clocks
        self.put(**results)

    def clock(self, **values: Any) -> None:
        """Register values, and move on one stage."""
        self.wait(1)
        self.put(**{name: self._later(self.m, value, name) for name, value in values.items()})

    def beside(self, block: Any, name: str, **inputs: Any) -> None:
        """Feed the named ports of a new block. Its one output is `name`, after its `latency`."""
        self.m.submodules[f"to_{name}"] = block
        self.m.d.comb += [getattr(block, port).eq(value) for port, value in inputs.items()]
        (output,) = (port for port, m in block.signature.members.items() if m.flow == Out)
        self._values[name] = getattr(block, output), self.clocks + block.latency

    def through(self, block: Any, name: str, **inputs: Any) -> None:
        """Like `beside`, and move on to the block's output."""
        self.beside(block, name, **inputs)
        self.wait(block.latency)

    def reduce(self, name: str, values: Sequence[Any], pair: Callable[[Any, Any], Value]) -> None:
        """Combine a power of two of values, one level of a tree in each stage."""
        while len(values) > 1:
            pairs = zip(values[::2], values[1::2], strict=True)
            self.wait(1)
            values = [self._later(self.m, pair(*it), f"{name}_{at}") for at, it in enumerate(pairs)]
        self.put(**{name: values[0]})

    def finish(self, latency: int, *outputs: tuple[Any, Any]) -> None:
        """Drive `(port, value)` pairs, and hold the block to the latency that it states."""
        assert self.clocks == latency, f"the latency is {self.clocks}, not {latency}"
        self.m.d.comb += [port.eq(value) for port, value in outputs]

    def __getattr__(self, name: str) -> Any:
        value, made = self._values[name]
        assert made <= self.clocks, f"{name} is not ready yet"
        value = self._later(self._delays, value, name, self.clocks - made)
        self.put(**{name: value})
        return value.value if isinstance(value, WithReset) else value

    def _later(self, m: Module, value: Any, name: str, clocks: int = 1) -> Any:
        """`value`, which is from so many `clocks` ago, at the present stage."""
        name = f"{self._prefix}{name}_s{self.clocks}"
        if isinstance(value, WithReset):
            return WithReset(delay(m, value.value, clocks, name=name, reset=True))
        return delay(m, value, clocks, name=name)
