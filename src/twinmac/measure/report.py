"""What we would want to know from a board's owner, as the comments of a hardware file."""

import platform
import re
import time
from collections.abc import Iterable, Iterator
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path
from statistics import median

from twinmac.devices.device import Device
from twinmac.spec.board import NAME, POOLS
from twinmac.spec.config import Hardware
from twinmac.spec.hardware_file import hardware_text
from twinmac.spec.program import Program

TITLE = "# twinmac self-test"
ROOT = Path("/")

_FILES = {
    "board": ("sys/firmware/devicetree/base/model", r"[^\0]+"),
    "system": ("etc/os-release", r'(?<=PRETTY_NAME=")[^"]*'),
    "kernel arguments": ("proc/cmdline", r"\b(?:cma|uio_pdrv_genirq\.of_id)=\S+"),
    "memory": ("proc/meminfo", r"(?:MemTotal|Cma\w+):.*"),
    "processor, kHz": ("sys/devices/system/cpu/cpu0/cpufreq/scaling_cur_freq", r"\d+"),
    "u-dma-buf": ("sys/module/u_dma_buf/version", r".+"),
    **{f"{it.name}, bytes": (f"sys/class/u-dma-buf/{it.name}/size", r"\d+") for it in POOLS},
    "build": (f"lib/firmware/xilinx/{NAME}/result.txt", r".+"),
}
"""Each with the parts of it that matter. None names the owner or the machine."""


def machine_facts() -> Iterator[tuple[str, str]]:
    yield "twinmac", version("twinmac")
    yield "Python", f"{platform.python_version()} on {platform.machine()}"
    yield "kernel", platform.release()
    for name, (path, pattern) in _FILES.items():
        text = ""
        with suppress(OSError):
            text = (ROOT / path).read_text(errors="replace")
        yield name, ", ".join(re.findall(pattern, text)) or "none"
    overlays = ROOT.glob("sys/kernel/config/device-tree/overlays/*")
    yield "overlays", ", ".join(sorted(it.name for it in overlays)) or "none"


def round_trip_seconds(device: Device) -> float:
    """From a doorbell through an interrupt to the counters, in wall time."""
    program, times = Program(b"", device.hardware.hash), []
    for _ in range(21):
        start = time.perf_counter()
        device.run(program)
        times.append(time.perf_counter() - start)
    return median(times)


def report_text(facts: Iterable[tuple[str, str]], hardware: Hardware) -> str:
    printable = ("".join(filter(str.isprintable, " ".join(f"{a}: {b}".split()))) for a, b in facts)
    return "\n".join([TITLE, "#", *(f"# {it}" for it in printable), "", hardware_text(hardware)])
