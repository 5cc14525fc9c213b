"""A Kria's `/dev` and `/sys` in a folder, with the simulated RTL behind them.

The UIO device is a FIFO and the pools are plain files. The test process stands in for the kernel
where a file cannot: it takes the writes that unmask the interrupt or maintain the cache, and the
accesses of the mapped registers. A pool's file is the processor's cache, and holds every line
until told otherwise. The simulator has its own copy, so missing maintenance shows as wrong data.
"""

import os
import time

import numpy as np

from twinmac.devices.board import uio
from twinmac.devices.simulator import Conditions
from twinmac.devices.simulator.build import simulator_library
from twinmac.devices.simulator.harness import Harness
from twinmac.spec.board import CLOCK_PROPERTIES, NAME, POOLS
from twinmac.spec.registers import CORE_CLOCKS_PER_TICK, address

_write = os.write


def put(path, contents):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(contents if isinstance(contents, bytes) else f"{contents}\n".encode())
    return path


def describe_uio(root, core_mhz=400, axi_mhz=250):
    put(root / "sys/class/uio/uio0/name", "axi-pmon")
    put(root / "sys/class/uio/uio4/name", NAME)
    for name, mhz in zip(CLOCK_PROPERTIES.values(), (core_mhz, axi_mhz), strict=True):
        put(root / "sys/class/uio/uio4/device/of_node" / name, (mhz * 10**6).to_bytes(4, "big"))
    (root / "dev").mkdir(exist_ok=True)
    return root / "dev/uio4"


def describe_pool(root, pool, size_bytes):
    """Returns its folder in sysfs and its address."""
    folder, start = root / "sys/class/u-dma-buf" / pool.name, pool.window_base + (64 << 20)
    attributes = {"phys_addr": f"{start:#018x}", "size": size_bytes}
    for name, value in (attributes | {"sync_for_cpu": 0, "sync_for_device": 0}).items():
        put(folder / name, value)
    os.truncate(put(root / "dev" / pool.name, b""), size_bytes)
    return folder, start


class Kria:
    def __init__(self, root, monkeypatch, hardware, pool_bytes=(4 << 20, 4 << 20), core_mhz=400):
        self.root = root
        self.harness = Harness(simulator_library(hardware), hardware, Conditions(state_noise=True))
        self.real_mhz = {"core": core_mhz, "axi": 250}
        self.interrupt_wired = True
        self.seconds_per_wait = 0.01
        """How much simulated time passes each time that the driver waits."""
        self.after_wait = lambda: None
        self._handlers = {}

        device = describe_uio(root, core_mhz)
        os.mkfifo(device)
        self._handlers[device.stat().st_ino] = self._unmask
        for pool, size_bytes in zip(POOLS, pool_bytes, strict=False):
            self._add_pool(pool, size_bytes)
        monkeypatch.setattr(os, "write", self._write)
        monkeypatch.setattr(uio, "map_registers", lambda _: self)

    def __getitem__(self, word):
        if isinstance(word, slice):
            return np.array([self[it] for it in range(word.start, word.stop)])
        for clock, per_tick in (("core", CORE_CLOCKS_PER_TICK), ("axi", 1)):
            if 4 * word == address(f"{clock}_ticks"):
                return int(time.perf_counter() * self.real_mhz[clock] * 1e6 / per_tick) % 2**32
        return self.harness.read_register(4 * word)

    def __setitem__(self, word, value):
        for each, its_value in np.broadcast(word, value):
            self.harness.write_register(4 * int(each), int(its_value))

    def _write(self, descriptor, data):
        handler = self._handlers.get(os.fstat(descriptor).st_ino)
        if handler is None:
            return _write(descriptor, data)
        handler(descriptor, data)
        return len(data)

    def _unmask(self, descriptor, data):
        assert np.frombuffer(data, np.int32).tolist() == [1]
        if self.harness.wait(self.seconds_per_wait) and self.interrupt_wired:
            _write(descriptor, bytes(4))
        self.after_wait()

    def _add_pool(self, pool, size_bytes):
        folder, start = describe_pool(self.root, pool, size_bytes)
        cache = np.memmap(self.root / "dev" / pool.name, np.uint8)
        ddr = np.zeros(size_bytes, np.uint8)
        ddr[: 4 << 20] = 0xA5  # what the last owner left
        self.harness.map(start, ddr)

        def mover(source, target, direction):
            def move(_, data):
                command = int(data, 0)
                offset, size = command >> 32, command & 0xFFFF_FFF0
                assert command & 15 == direction << 2 | 1 and offset + size <= size_bytes
                lines = slice(offset // 64 * 64, -(-(offset + size) // 64) * 64)
                target[lines] = source[lines]

            return move

        self._handlers[(folder / "sync_for_device").stat().st_ino] = mover(cache, ddr, 1)
        self._handlers[(folder / "sync_for_cpu").stat().st_ino] = mover(ddr, cache, 2)
