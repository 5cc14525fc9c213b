"""`twinmac kit` and `twinmac selftest`."""

from contextlib import closing
from typing import Annotated

from typer import Option

from twinmac.cli import options
from twinmac.cli.output import print_table, provenance
from twinmac.errors import TwinmacError
from twinmac.host.progress import say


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
    backend: options.DeviceBackend = "board", hardware: options.HardwareName = "kv260"
) -> None:
    """Check each unit against the emulator, and measure memory bandwidth.

    Example: twinmac selftest --backend rtl
    """
    from twinmac.devices.backends import CYCLES_SOURCES, open_device
    from twinmac.measure.selftest import selftest
    from twinmac.spec.hardware_file import load_hardware

    with closing(open_device(backend, load_hardware(hardware))) as device:
        result = selftest(device)
    print(f"{backend}, hardware {device.hardware.hash:08x}")
    rows = [(check.unit, check.failure or "ok") for check in result.checks]
    print_table(rows + [(name, f"{rate:.2f} GB/s") for name, rate in result.gb_per_s.items()])
    if not result.passed:
        raise TwinmacError("the self-test failed")
    print(provenance(CYCLES_SOURCES[backend], device.hardware.clocks.core_mhz))
