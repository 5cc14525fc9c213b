"""`twinmac kit` and `twinmac selftest`."""

from contextlib import closing, nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

from twinmac.cli import options
from twinmac.cli.output import print_table, provenance
from twinmac.errors import TwinmacError
from twinmac.host.progress import say

if TYPE_CHECKING:
    from twinmac.spec.config import Hardware


def kit(
    output: options.Output,
    core_mhz: Annotated[
        float | None, Option(help="The first core clock to try.", show_default="the hardware's")
    ] = None,
    hardware: options.HardwareName = "kv260",
) -> None:
    """Write everything needed to build and load the KV260 bitstream.

    Example: twinmac kit -o kit && make -C kit
    """
    from twinmac.export.kit import write_kit
    from twinmac.spec.hardware_file import load_hardware

    write_kit(load_hardware(hardware), output, core_mhz)
    say(f"Wrote the kit to {output}. Run `make` there on a machine with Vivado.")


def selftest(
    backend: options.DeviceBackend = "board",
    hardware: options.HardwareName = "kv260",
    report: Annotated[
        Path | None,
        Option(metavar="FILE", help="Write all that was found, as a hardware file for `estimate`."),
    ] = None,
) -> None:
    """Check each unit against the emulator, and measure memory bandwidth.

    On a board, also find the best way to deal the weight stream to the ports, and keep it.

    Example: twinmac selftest --backend rtl
    """
    from twinmac.devices.backends import CYCLES_SOURCES
    from twinmac.host.outputs import writing_file
    from twinmac.measure.report import TITLE, machine_facts, report_text
    from twinmac.spec.hardware_file import load_hardware

    found, rows, failure = load_hardware(hardware), [], None
    with writing_file(report, TITLE.encode()) if report else nullcontext() as scratch:
        try:  # A board that fails is the one that we most want to hear of.
            found = _test(backend, found, rows)
        except TwinmacError as error:
            failure = error
        if scratch:
            ending = [("failure", str(failure))] if failure else []
            scratch.write_text(report_text([*machine_facts(), *rows, *ending], found), "utf-8")
    if rows:
        print_table(rows)
    if failure:
        raise failure
    print(provenance(CYCLES_SOURCES[backend], found.clocks.core_mhz))


def _test(backend: str, hardware: "Hardware", rows: list[tuple[str, str]]) -> "Hardware":
    """Adds each finding to `rows`, and returns the hardware as it was measured."""
    from twinmac.devices.backends import open_device
    from twinmac.devices.dealing import remember
    from twinmac.devices.driver import Driver
    from twinmac.measure.report import round_trip_seconds
    from twinmac.measure.selftest import as_measured, selftest, tune

    with closing(open_device(backend, hardware)) as device:
        hardware, clocks = device.hardware, device.hardware.clocks
        rows.append((backend, f"hardware {hardware.hash:08x}"))
        rows.append(("clocks", f"{clocks.core_mhz:g} and {clocks.axi_mhz:g} MHz"))
        result = selftest(device)
        rows += [(check.unit, check.failure or "ok") for check in result.checks]
        rows += [(name, f"{rate:.2f} GB/s") for name, rate in result.gb_per_s.items()]
        if not result.passed:
            raise TwinmacError("the self-test failed")
        if backend != "board" or not isinstance(device, Driver):
            return hardware
        rows.append(("an empty run", f"{round_trip_seconds(device) * 1e6:.0f} µs"))
        rates = tune(device)
        remember(hardware, device.dealing)
        for dealing, rate in rates.items():
            name = "stripes of {} lines, lead {}".format(*dealing)
            rows.append((name + ", kept" * (dealing == device.dealing), f"{rate:.2f} GB/s"))
        return as_measured(hardware, rates[device.dealing])
