from contextlib import closing

import pytest

from twinmac.devices.backends import ModelledDevice
from twinmac.devices.simulator import Conditions, Simulator
from twinmac.measure.selftest import selftest
from twinmac.spec.config import PRESETS
from twinmac.spec.instruction import INSTRUCTION_BYTES
from twinmac.spec.isa import Opcode
from twinmac.spec.program import DeviceFaultError, Fault

TINY = PRESETS["tiny"]


def test_the_rtl_passes_and_its_bandwidth_is_within_the_profile():
    with closing(Simulator(TINY, Conditions(state_noise=True))) as device:
        result = selftest(device)
    assert [check.failure for check in result.checks] == [None] * 4
    assert 4 < result.gb_per_s["weight stream"] < 13.33
    assert 3 < result.gb_per_s["store"] < 3.96


@pytest.mark.parametrize(
    ("opcode", "unit", "cause"),
    [(Opcode.GEMV, "GEMV", "1 bytes differ"), (Opcode.CVO_EXP, "SFU", "instruction 5")],
)
def test_a_broken_unit_is_named(opcode, unit, cause):
    class Broken(ModelledDevice):
        def run(self, program, arguments=(), *, trace=False):
            report = super().run(program, arguments)
            if opcode in program.code[::INSTRUCTION_BYTES]:
                if unit == "SFU":
                    raise DeviceFaultError(Fault.STALL, 5)
                self.write(1, 9, self.read(1, 9, 1) ^ 1)
            return report

    result = selftest(Broken(TINY))
    failures = {check.unit: check.failure for check in result.checks if check.failure}
    assert not result.passed and list(failures) == [unit] and cause in failures[unit]
