"""Random Amaranth designs, with every kind of expression and statement that the writer takes."""

import operator
from random import Random

from amaranth import Array, Cat, Const, Module, Mux, Shape, Signal
from amaranth.lib import data, wiring
from amaranth.lib.memory import Memory
from amaranth.lib.wiring import In, Out

NAMES = ("add", "sub", "mul", "and_", "or_", "xor", "eq", "ne", "lt", "le", "gt", "ge")
BINARY = [getattr(operator, name) for name in NAMES]
UNARY = ("__neg__", "__invert__", "__abs__", "any", "all", "xor", "as_signed", "as_unsigned")
AWKWARD_NAMES = ("wire", "x", "x", "2nd", "a.b c", "", "o0", "unused_bits")


class RandomLogic(wiring.Component):
    """Nothing moves without `enable`."""

    def __init__(self, seed, depth=2):
        self.rng, self.depth = Random(seed), depth
        self.inputs = {f"i{n}": self.shape() for n in range(5)}
        self.outputs = {f"o{n}": self.shape() for n in range(4 + 6 * depth)}
        ports = {name: In(shape) for name, shape in self.inputs.items()}
        ports |= {name: Out(shape) for name, shape in self.outputs.items()}
        super().__init__({**ports, "enable": In(1), "valid": Out(1)})
        self.seed = seed

    def shape(self):
        return Shape(self.rng.choice((1, 1, 2, 3, 5, 8, 13)), self.rng.random() < 0.4)

    def small(self, depth):
        return self.value(depth)[: self.rng.randint(0, 3)]

    def value(self, depth=2):
        rng = self.rng
        if depth == 0 or rng.random() < 0.1:
            if rng.random() < 0.15:
                return Const(rng.choice((0, 1, -1, rng.getrandbits(13))), self.shape())
            return rng.choice(self.known)
        a, b = self.value(depth - 1), self.value(depth - 1)
        low = rng.randrange(len(a))
        # Past the end of any other value, Amaranth's simulator differs from its own netlist.
        whole = a if isinstance(a, Signal) else Cat(a)
        made = rng.choice(
            [
                *[lambda: rng.choice(BINARY)(a, b)] * 6,
                *[lambda: getattr(a, rng.choice(UNARY))()] * 2,
                lambda: rng.choice((operator.lshift, operator.rshift))(a, self.small(depth - 1)),
                lambda: a[low : rng.randint(low + 1, len(a))],
                lambda: Cat(a, b.replicate(rng.randint(0, 2))),
                lambda: Mux(self.small(depth - 1), a, b),
                lambda: whole.bit_select(self.small(depth - 1) | Const(0, 1), rng.randint(1, 5)),
                lambda: whole.word_select(self.small(depth - 1) | Const(0, 1), rng.randint(1, 3)),
                lambda: Array([a, b, *rng.choices(self.known, k=6)])[self.small(0)].as_value(),
            ]
        )()
        made = made[:20].as_signed() if len(made) > 20 else made
        if rng.random() < 0.1:
            self.shared.append(made)
        return made

    def target(self, signal):
        low = self.rng.randrange(len(signal))
        chosen = signal.bit_select(self.small(0) | Const(0, 1), 1)
        return self.rng.choice((signal, signal, signal[low:], signal[: low + 1], chosen))

    def statements(self, m, domain, signals, depth=2):
        rng = self.rng
        for _ in range(rng.randint(1, 2)):
            kind = rng.randrange(3) if depth else 0
            if kind == 0:
                m.d[domain] += self.target(rng.choice(signals)).eq(self.value())
            elif kind == 1:
                arms = [m.If(self.value(1).as_unsigned()), m.Elif(self.small(1)), m.Else()]
                for arm in arms[: rng.randint(1, 3)]:
                    with arm:
                        self.statements(m, domain, signals, depth - 1)
            else:
                with m.Switch(Cat(self.value(1), Const(0, 3))[:3]):
                    digits = rng.choice(("01", "01-"))
                    for _ in range(rng.choice((2, 7))):
                        patterns = (
                            "".join(rng.choices(digits, k=3)) for _ in range(rng.randint(1, 2))
                        )
                        with m.Case(*patterns):
                            self.statements(m, domain, signals, 0)
                    with m.Default():
                        if rng.random() < 0.5:
                            self.statements(m, domain, signals, 0)

    def signal(self, **options):
        if self.rng.random() < 0.3:
            return Signal(
                data.StructLayout({"low": 2, "high": 3}), name="pair", **options
            ).as_value()
        name = self.rng.choice(AWKWARD_NAMES).replace(" ", "-")
        return Signal(self.shape(), name=name, init=0, **options)

    def memory(self, m):
        init = [self.rng.getrandbits(6) for _ in range(self.rng.choice((0, 4)))]
        m.submodules += (memory := Memory(shape=6, depth=4, init=init))
        write, read = memory.write_port(granularity=3), memory.read_port(domain="comb")
        m.d.comb += [it.eq(self.value()) for it in (write.addr, write.data, read.addr)]
        m.d.comb += write.en.eq(Mux(self.enable, self.value(), 0))
        return read.data

    def elaborate(self, platform):
        m, rng = Module(), self.rng
        rng.seed(self.seed)
        registers = [self.signal(reset_less=rng.random() < 0.5) for _ in range(3)]
        registers.append(Signal(4, init=9))
        self.known, self.shared = [*(getattr(self, it) for it in self.inputs), *registers], []
        for step in range(4):
            self.statements(m, "comb", wires := [self.signal()])
            if self.depth and step % 2:
                m.submodules += (child := RandomLogic(rng.random(), self.depth - 1))
                m.d.comb += [
                    getattr(child, it).eq(self.value(rng.randrange(2))) for it in child.inputs
                ]
                m.d.comb += child.enable.eq(self.enable)
                wires += [getattr(child, it) for it in child.outputs]
            self.known += [*wires, *self.shared[-2:]]
        self.known.append(self.memory(m))
        with m.If(self.enable):
            for _ in range(3):
                self.statements(m, "sync", registers)
        m.d.comb += [getattr(self, it).eq(self.value(rng.randrange(4))) for it in self.outputs]
        m.d.comb += self.valid.eq(self.enable)
        return m
