"""Measures a job's GPUs, processor, memory and disk. What cannot be measured is left out.

The client has no dependencies, so this reads /proc, and calls NVIDIA's management library itself.
"""

from __future__ import annotations

import ctypes
import os
import shutil
import time
from collections import defaultdict
from contextlib import suppress
from pathlib import Path
from statistics import fmean

from heldout.files import has_variable
from heldout.protocol import GPU_IDLE

GIB = 1024**3
# A GPU that is busy for less than this percentage of the time is idle.
IDLE_PERCENT = 5


class Processes:
    """Tells a job's processes from the others: they descend from this one, or have its variable. Only on Linux."""

    def __init__(self, variable: str, value: str) -> None:
        self._mark = (variable, value)
        # Whether each living process is the job's, and each that was ever seen.
        self.living: dict[int, bool] = {}
        self.seen: dict[int, bool] = {}

    def refresh(self) -> None:
        pids = {int(path.name) for path in Path("/proc").glob("[0-9]*")} - {os.getpid()}
        self.living = {pid: is_ours for pid, is_ours in self.living.items() if pid in pids}
        for pid in sorted(pids - self.living.keys()):
            if fields := _status(pid):
                parent = int(fields[1])
                is_ours = parent == os.getpid() or self.living.get(parent) or has_variable(pid, *self._mark)
                self.living[pid] = self.seen[pid] = is_ours


def _status(pid: int) -> list[bytes]:
    """The fields of proc_pid_stat(5), from the third on."""
    try:
        return Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
    except OSError:
        return []


class _Nvml:
    """The calls and structures are those of nvml.h. Each call returns 0 if it succeeded."""

    def __init__(self, ids: list[str] | None) -> None:
        """`ids` are as in CUDA_VISIBLE_DEVICES. None stands for every GPU."""
        self._devices: dict[int, ctypes.c_void_p] = {}
        if ids == []:
            return
        try:
            self._library = ctypes.CDLL("libnvidia-ml.so.1")
        except OSError:
            return
        count = ctypes.c_uint()
        if self._library.nvmlInit_v2() or self._library.nvmlDeviceGetCount_v2(ctypes.byref(count)):
            return
        for index in range(count.value):
            device, uuid = ctypes.c_void_p(), ctypes.create_string_buffer(96)
            if self._library.nvmlDeviceGetHandleByIndex_v2(index, ctypes.byref(device)):
                continue
            self._library.nvmlDeviceGetUUID(device, uuid, len(uuid))
            # Numbered as the job sees them, so that runs on different GPUs share their charts.
            for place, name in enumerate(map(str, range(count.value)) if ids is None else ids):
                if name == str(index) or (name.startswith("GPU-") and uuid.value.decode().startswith(name)):
                    self._devices[place] = device

    def read(self) -> dict[str, float]:
        values: dict[str, float] = {}
        for place, device in self._devices.items():
            # Busy and memory-bound percentages; total, free and used bytes; milliwatts.
            rates, memory, power = (ctypes.c_uint * 2)(), (ctypes.c_ulonglong * 3)(), ctypes.c_uint()
            if not self._library.nvmlDeviceGetUtilizationRates(device, rates):
                values[f"gpu{place}/busy_percent"] = rates[0]
            if not self._library.nvmlDeviceGetMemoryInfo(device, memory):
                values[f"gpu{place}/memory_gib"] = memory[2] / GIB
            if not self._library.nvmlDeviceGetPowerUsage(device, ctypes.byref(power)):
                values[f"gpu{place}/power_watts"] = power.value / 1000
        return values


class SystemMeter:
    """`gpus` are those given to the job. With None, all are shown, and none is called idle: it may be another's."""

    def __init__(self, processes: Processes, folder: Path, gpus: list[str] | None) -> None:
        self._processes = processes
        self._folder = folder
        self._nvml = _Nvml(gpus)
        self._owns_gpus = gpus is not None
        self._samples: dict[str, list[float]] = defaultdict(list)
        self._idle_since: dict[str, float] = {}
        self._ticks, self._ticks_at = 0, time.monotonic()

    def sample(self) -> None:
        """NVML tells only of the last second or less, so GPUs are sampled more often than they are reported."""
        values, now = self._nvml.read(), time.monotonic()
        for name, value in values.items():
            self._samples[name].append(value)
        idle = [name for name, value in values.items() if name.endswith("/busy_percent") and value < IDLE_PERCENT]
        self._idle_since = {name: self._idle_since.get(name, now) for name in idle}

    def report(self) -> dict[str, float]:
        """Of the time since the last report: the peak of each GPU's memory, and the means of its other figures."""
        values = {name: (max if name.endswith("_gib") else fmean)(each) for name, each in self._samples.items()}
        self._samples.clear()
        if self._owns_gpus and any(name.endswith("/busy_percent") for name in values):
            now = time.monotonic()
            values[GPU_IDLE] = now - min(self._idle_since.values(), default=now)
        with suppress(OSError):
            values["disk_free_gib"] = shutil.disk_usage(self._folder).free / GIB
        return {name: round(value, 4) for name, value in (values | self._of_processes()).items()}

    def _of_processes(self) -> dict[str, float]:
        self._processes.refresh()
        rows = [row for pid, is_ours in self._processes.living.items() if is_ours and (row := _status(pid))]
        if not (pages := sum(int(row[21]) for row in rows)):
            return {}
        # A process's own time, and that of the children that it has waited for.
        ticks, now = sum(int(field) for row in rows for field in row[11:15]), time.monotonic()
        values = {"memory_gib": pages * os.sysconf("SC_PAGE_SIZE") / GIB}
        # The sum falls when a process ends with no parent in the job, and then says nothing.
        if ticks >= self._ticks:
            values["cpu_cores"] = (ticks - self._ticks) / os.sysconf("SC_CLK_TCK") / (now - self._ticks_at)
        self._ticks, self._ticks_at = ticks, now
        return values
