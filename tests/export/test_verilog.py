"""The Verilog writer, against Amaranth's own simulator."""

import re
from random import Random

import pyslang
import pytest
from amaranth import Cat, Module, Print, Signal
from amaranth.lib import wiring
from amaranth.lib.wiring import In, Out
from amaranth.sim import Simulator

from tests.export.random_logic import RandomLogic
from tests.icarus import Design, slang_errors
from twinmac.errors import TwinmacError
from twinmac.export.bundles.testbench import Stream, StreamTest
from twinmac.export.verilog import write_design
from twinmac.export.verilog.text import KEYWORDS
from twinmac.host.tools import run_tool
from twinmac.rtl.blocks.streams import delay


def as_amaranth_simulates(block, inputs, outputs, clocks=60):
    """A test that expects of the Verilog what Amaranth's simulator gives for random inputs."""
    rng, given, results = Random(0), [], []
    widths = [{it: len(getattr(block, it)) for it in names} for names in (inputs, outputs)]

    async def bench(ctx):
        ctx.set(block.enable, 1)
        for _ in range(clocks):
            given.append([rng.getrandbits(bits) for bits in widths[0].values()])
            for name, value in zip(inputs, given[-1], strict=True):
                ctx.set(getattr(block, name), value)
            results.append([ctx.get(getattr(block, name)) for name in outputs])
            await ctx.tick()

    simulator = Simulator(block)
    simulator.add_clock(1e-6)
    simulator.add_testbench(bench)
    simulator.run()
    return StreamTest(
        [Stream("inputs", widths[0], given, "enable")],
        [Stream("outputs", widths[1], results, "valid")],
    )


@pytest.mark.parametrize("seed", range(6))
def test_random_logic_does_what_amaranth_simulates(tmp_path, seed):
    block = RandomLogic(seed)
    Design(block, tmp_path).run(as_amaranth_simulates(block, block.inputs, block.outputs))
    assert (tmp_path / "dut.veo").exists()  # so it did not go through Amaranth's back end
    assert not slang_errors(tmp_path.glob("rtl/*.v"))


class Small(wiring.Component):
    """verilator lint_off WIDTH */ `include "x" \\
    synthesis translate_off
    endmodule Σ\x0cmodule é"""

    i: In(4)
    enable: In(1)
    o: Out(4)
    valid: Out(1)

    def __init__(self, logic):
        self.logic = logic
        super().__init__()

    def elaborate(self, platform):
        m = Module()
        held = Signal(4)
        with m.If(self.enable):
            m.d.sync += held.eq(self.i)
        m.d.comb += [self.o.eq(self.logic(m, self.i) ^ held), self.valid.eq(self.enable)]
        return m


def ripple(m, i):
    """Each bit of a wire feeds the next."""
    carry, moved = Signal(4), Signal(4)
    m.d.comb += [carry.eq(i | moved), moved.eq(Cat(0, carry[:3]) & ~i.rotate_left(2))]
    return carry


def printing(m, i):
    m.d.sync += Print("seen")
    return i


@pytest.mark.parametrize(
    ("logic", "is_ours"), [(ripple, True), (printing, False), (lambda m, i: i // 3, False)]
)
def test_unusual_logic_and_an_awkward_docstring_still_work(tmp_path, logic, is_ours):
    block = Small(logic)
    Design(block, tmp_path).run(as_amaranth_simulates(block, ["i"], ["o"], clocks=20))
    assert (tmp_path / "dut.veo").exists() == is_ours
    assert not slang_errors(tmp_path.glob("rtl/*.v"))
    if is_ours:
        lint = ["--lint-only", "-Wall", "-Wno-UNOPTFLAT", "rtl/dut.v"]
        assert run_tool("verilator", lint, tmp_path) == ""
        assert not run_tool("yosys", ["-q", "-p", "hierarchy -top dut", "rtl/dut.v"], tmp_path)


def test_an_attributes_text_stays_text(tmp_path):
    words = 'a "b" *) \\ \n c'

    def marked(m, i):
        m.d.sync += (register := Signal(4, name="marked", attrs={"note": words})).eq(i)
        return register

    write_design(Small(marked), "dut", tmp_path)
    compilation = pyslang.ast.Compilation()
    compilation.addSyntaxTree(pyslang.syntax.SyntaxTree.fromFile(str(tmp_path / "rtl/dut.v")))
    (note,) = compilation.getAttributes(compilation.getRoot().lookupName("dut.marked"))
    assert note.value.convertToStr().value == words


def test_every_keyword_that_slang_knows_is_avoided():
    kinds = (it for it in dir(pyslang.parsing.TokenKind) if it.endswith("Keyword"))
    assert {it.removesuffix("Keyword").lower() for it in kinds} <= {
        it.replace("_", "") for it in KEYWORDS
    }


def test_a_keyword_cannot_name_a_design(tmp_path):
    with pytest.raises(TwinmacError, match="'table' is a keyword"):
        write_design(None, "table", tmp_path)


def test_a_delay_is_named_after_its_signal_or_must_be_given_a_name(tmp_path):
    def delays(m, i):
        with pytest.raises(TypeError, match="give a name"):
            delay(m, i + 1)
        return delay(m, delay(m, i), 3) + delay(m, i + 1, name="next")

    write_design(Small(delays), "dut", tmp_path)
    registers = re.findall(r"^ +reg \S+ (\w+)", (tmp_path / "rtl/dut.v").read_text(), re.M)
    assert sorted(registers) == ["held", "i_d1", "i_d4", "i_d4_line", "next"]
