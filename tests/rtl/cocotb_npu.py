"""Runs inside Icarus: the driver, on cocotbext-axi's AXI-Lite master and memories."""

import logging
import os
import pickle
import random
from itertools import count
from pathlib import Path

import cocotb
import numpy as np
from cocotb.clock import Clock
from cocotb.task import bridge, resume
from cocotb.triggers import ClockCycles, First, RisingEdge, Timer
from cocotbext.axi import AxiBus, AxiLiteBus, AxiLiteMaster, AxiRam
from cocotbext.axi.sparse_memory import SparseMemory

from twinmac.devices.driver import Driver, check_identity
from twinmac.spec.registers import ADDRESS_BITS

PAYLOADS = {
    "ar": "id addr len size burst cache prot",
    "aw": "id addr len size burst cache prot",
    "w": "data strb last",
}


class Buffer:
    def __init__(self, memory, address, size_bytes):
        self.memory, self.address, self.size_bytes = memory, address, size_bytes

    def write(self, offset, data):
        self.memory.write(self.address + offset, data.tobytes())

    def view(self, offset, size_bytes):
        return np.frombuffer(self.memory.read(self.address + offset, size_bytes), np.uint8)

    def free(self):
        pass


class Transport:
    def __init__(self, dut, ports):
        logging.getLogger(f"cocotb.{dut._name}").setLevel(logging.WARNING)
        self.dut = dut
        self.memory = SparseMemory(2**ADDRESS_BITS)
        self.addresses = (8 * (n % 2) << 32 | n << 24 for n in count(1))
        timing = {"clock": dut.aclk, "reset": dut.aresetn, "reset_active_level": False}
        self.master = AxiLiteMaster(AxiLiteBus.from_prefix(dut, "s_axi"), **timing)
        rams = [
            AxiRam(AxiBus.from_prefix(dut, f"m{port}_axi"), **timing, mem=self.memory)
            for port in range(ports)
        ]
        chance = random.Random(0)
        for model in (self.master, *rams):
            reads, writes = model.read_if, model.write_if
            channels = (reads.ar_channel, reads.r_channel)
            for channel in (*channels, writes.aw_channel, writes.w_channel, writes.b_channel):
                channel.set_pause_generator(chance.random() < 0.3 for _ in count())

    @resume
    async def read_register(self, offset):
        return await self.master.read_dword(offset)

    @resume
    async def write_register(self, offset, value):
        await self.master.write_dword(offset, value)

    @resume
    async def wait(self, seconds):
        if not self.dut.irq.value:
            await First(RisingEdge(self.dut.irq), Timer(round(seconds * 1e9), "ns"))
        return bool(self.dut.irq.value)

    def read_registers(self, offset, count):
        return [self.read_register(offset + 4 * index) for index in range(count)]

    def write_registers(self, offset, indices, values):
        for index, value in zip(indices.tolist(), values.tolist(), strict=True):
            self.write_register(offset + 4 * index, value)

    def host_seconds(self):
        return 0.0

    def allocate(self, size_bytes):
        return Buffer(self.memory, next(self.addresses), size_bytes)


async def watch(dut, ports, bursts):
    """No control output is ever X, nor any payload that is valid. Also collects the bursts."""
    payloads = {"s_axi_b": "resp", "s_axi_r": "data resp"}
    controls = ["irq", "activity", "s_axi_awready", "s_axi_wready", "s_axi_arready"]
    for port in range(ports):
        payloads |= {f"m{port}_axi_{channel}": names for channel, names in PAYLOADS.items()}
        controls += [f"m{port}_axi_rready", f"m{port}_axi_bready"]

    def known(name):
        value = dut[name].value
        assert value.is_resolvable, f"{name} is {value}"
        return int(value)

    while True:
        await RisingEdge(dut.aclk)
        for name in controls:
            known(name)
        for channel, names in payloads.items():
            if known(f"{channel}valid"):
                payload = {name: known(channel + name) for name in names.split()}
                if "addr" in payload and known(f"{channel}ready"):
                    bursts.append((channel[-2:], payload["addr"], 16 * (payload["len"] + 1)))


@cocotb.test()
async def run_case(dut):
    exchange = Path(os.environ["EXCHANGE"])
    hardware, case = pickle.loads(exchange.read_bytes())
    ports, bursts = hardware.memory.ports, []
    dut.aresetn.value = 0
    Clock(dut.core_clk, 2500, "ps").start(start_high=False)
    Clock(dut.aclk, 4000, "ps").start(start_high=False)
    transport = Transport(dut, ports)
    await ClockCycles(dut.aclk, 32)
    dut.aresetn.value = 1
    cocotb.start_soon(watch(dut, ports, bursts))

    @bridge
    def run():
        check_identity(transport, hardware)
        return case.run(Driver(hardware, transport, "rtl", timeout_s=20e-6))

    exchange.write_bytes(pickle.dumps((await run(), bursts)))
