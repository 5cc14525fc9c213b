"""The threads that enter the interpreter. `kernels.team` shares the work among them."""

import os
import time
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np
from numpy.typing import NDArray

from twinmac.devices.emulator.state import PAUSED
from twinmac.host.native import Kernel
from twinmac.spec.program import Fault

MAX_THREADS = 64
MAX_DEFAULT_THREADS = 8
"""Decode is bound by memory, and most matmuls have few blocks to share."""

ALONE_PER_LOST_SECOND, LONGEST_ALONE_S = 10, 0.5

_interpret = Kernel("devices/emulator/kernels/interpreter.py", "interpret")


def default_threads() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min(cores or 1, MAX_DEFAULT_THREADS)


class Threads:
    """The caller leads, and the others follow.

    Threads that wait for one another are slower than one if other programs want the cores. So a
    leader that was off its core for a quarter of a run works alone for a while.
    """

    def __init__(self, count: int, machine: NDArray[np.void], owner: object) -> None:
        """`owner` holds the memories that `machine` points to: a follower can outlast a run."""
        self._machine, self._owner = machine, owner
        self._enter(0)  # So that it is compiled now. There is no program yet.
        self._followers = [ThreadPoolExecutor(1, "emulator") for _ in range(1, count)]
        self._visits: dict[int, Future[int]] = {}
        self._alone_until = 0.0

    def run(self) -> Fault:
        start, start_cpu = time.perf_counter(), time.thread_time()
        followers = self._followers if start >= self._alone_until else []
        self._machine["threads"] = 1 + len(followers)
        outcome = PAUSED
        while outcome == PAUSED:
            for thread, follower in enumerate(followers, 1):
                if thread not in self._visits or self._visits[thread].done():
                    self._visits[thread] = follower.submit(self._enter, thread)
            outcome = self._enter(0)

        end = time.perf_counter()
        lost_s = end - start - (time.thread_time() - start_cpu)
        if lost_s > (end - start) / 4:
            self._alone_until = end + min(ALONE_PER_LOST_SECOND * lost_s, LONGEST_ALONE_S)
        return Fault(outcome)

    def close(self) -> None:
        while self._followers:
            self._followers.pop().shutdown()

    def _enter(self, thread: int) -> int:
        return _interpret(self._machine.ctypes.data, thread)
