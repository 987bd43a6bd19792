"""The CPU time that a process and all of its descendants have used."""

import sys
import time
from contextlib import suppress

import psutil


def cpu_ms(pid: int) -> float:
    """User and system time, of descendants that have exited too."""
    root = psutil.Process(pid)
    while True:
        family = [root, *root.children(recursive=True)]
        collected = _of_collected_children(root)
        with suppress(psutil.NoSuchProcess, OSError):
            total = sum(_own(process) + _of_collected_children(process) for process in family)
            # A child that was collected meanwhile may have been counted twice, or not at all.
            if collected == _of_collected_children(root):
                return total * 1000


def _of_collected_children(process: psutil.Process) -> float:
    times = process.cpu_times()
    return times.children_user + times.children_system


def _own(process: psutil.Process) -> float:
    if sys.platform == "linux":
        # The id that clock_getcpuclockid gives. It counts nanoseconds, and /proc only ticks of 10 ms.
        return time.clock_gettime((~process.pid << 3) | 2)
    return sum(process.cpu_times()[:2])
