"""How calls are timed on the CPU and on a GPU, and the most that each can do."""

import ctypes
import statistics
import time
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

import foveal
from foveal import _core
from foveal._bench.arrays import Arrays, NumpyArrays, TorchArrays, optional_module
from foveal._bench.workloads import Call

REST_SECONDS = 0.2
REPEATS = 25
EVICTED_BYTES = 256 << 20


class Machine(ABC):
    name: str

    @abstractmethod
    def arrays(self) -> Arrays: ...

    @abstractmethod
    def ceilings(self) -> dict[str, float]: ...

    @abstractmethod
    def prepare(self, call: Call) -> tuple[Call, Any]:
        """Runs the call. Returns what to repeat, and the result."""

    @abstractmethod
    def repeat(self, call: Call, times: int = REPEATS) -> list[float]:
        """The microseconds of each run."""

    def microseconds(self, call: Call, inspect: Callable[[Any], object] | None = None) -> float:
        """The median time. `inspect` gets the call's result, during the rest before the timed runs."""
        repeatable, result = self.prepare(call)
        rested = time.monotonic() + REST_SECONDS
        if inspect:
            inspect(result)
        self._rest(until=rested)
        return statistics.median(self.repeat(repeatable))

    def _rest(self, until: float) -> None:
        time.sleep(max(until - time.monotonic(), 0))


def use_threads(count: int) -> None:
    ctypes.CDLL(_core.__file__).omp_set_num_threads(count)


class Cpu(Machine):
    _FEWEST_REPEATS = 7
    _ENOUGH_SECONDS = 1.5

    def __init__(self, threads: int) -> None:
        cpu = next(device for device in foveal.devices() if device.kind == "cpu")
        self.name = f"{cpu.name}, {threads} thread{'s' * (threads != 1)}"
        self._torch = optional_module("torch")
        if self._torch:
            self._torch.set_num_threads(threads)
        use_threads(threads)

    def arrays(self) -> Arrays:
        return TorchArrays("cpu") if self._torch else NumpyArrays()

    def ceilings(self) -> dict[str, float]:
        if not self._torch:
            return {}
        square, block = self._torch.randn(2048, 2048), self._torch.ones(EVICTED_BYTES // 4)
        return {
            "fp32_tflops": 2 * 2048**3 / self.microseconds(lambda: square @ square) / 1e6,
            "read_gbps": block.nbytes / self.microseconds(block.sum) / 1e3,
        }

    def prepare(self, call: Call) -> tuple[Call, Any]:
        return call, call()

    def _rest(self, until: float) -> None:
        # The reference's BLAS threads spin for a while after their last product.
        time.sleep(REST_SECONDS)

    def repeat(self, call: Call, times: int = REPEATS) -> list[float]:
        seconds: list[float] = []
        while len(seconds) < times:
            if len(seconds) >= self._FEWEST_REPEATS and sum(seconds) >= self._ENOUGH_SECONDS:
                break
            start = time.perf_counter()
            call()
            seconds.append(time.perf_counter() - start)
        return [each * 1e6 for each in seconds]


class Gpu(Machine):
    def __init__(self) -> None:
        torch = self._torch = optional_module("torch")
        self.name = torch.cuda.get_device_name()
        torch.cuda.set_stream(torch.cuda.Stream())  # The default stream cannot be captured.
        self._evictor = torch.ones(EVICTED_BYTES // 4, device="cuda")
        self._events = [[torch.cuda.Event(enable_timing=True) for _ in range(2)] for _ in range(REPEATS)]
        # Graphs share one pool, since memory of their own stays reserved after them. The last keeps it alive.
        self._pool, self._last_graph = torch.cuda.graph_pool_handle(), None

    def arrays(self) -> Arrays:
        return TorchArrays("cuda")

    def ceilings(self) -> dict[str, float]:
        torch, size = self._torch, 8192
        left, right = (torch.randn(size, size, dtype=torch.bfloat16, device="cuda") for _ in range(2))
        block, one = torch.ones(1 << 29, device="cuda"), torch.ones((), device="cuda")
        ceilings = {
            "bf16_tflops": 2 * size**3 / self.microseconds(lambda: left @ right.T) / 1e6,
            "read_gbps": block.nbytes / self.microseconds(block.sum) / 1e3,
            "empty_launch_us": self.microseconds(lambda: one.fill_(1)),
        }
        if torch.cuda.get_device_capability() >= (8, 9):
            left8, right8 = left.to(torch.float8_e4m3fn), right.to(torch.float8_e4m3fn)
            product_us = self.microseconds(
                lambda: torch._scaled_mm(
                    left8, right8.T, one, one, out_dtype=torch.bfloat16, use_fast_accum=True
                )
            )
            ceilings["fp8_tflops"] = 2 * size**3 / product_us / 1e6
        return ceilings

    def host_microseconds(self, call: Call) -> float:
        """The time to queue one call, in bursts too short to fill the launch queue."""
        burst, times = 100, []
        for _ in range(101):
            self._torch.cuda.synchronize()
            start = time.perf_counter()
            for _ in range(burst):
                call()
            times.append((time.perf_counter() - start) / burst * 1e6)
        self._torch.cuda.synchronize()
        return statistics.median(times)

    def prepare(self, call: Call) -> tuple[Call, Any]:
        call()
        graph = self._torch.cuda.CUDAGraph()
        graph.capture_begin(self._pool)
        try:
            result = call()
        finally:
            graph.capture_end()
        self._last_graph = graph
        graph.replay()
        self._torch.cuda.synchronize()
        return graph.replay, result

    def repeat(self, call: Call, times: int = REPEATS) -> list[float]:
        for start, end in self._events[:times]:
            self._evictor.sum()
            start.record()
            call()
            end.record()
        self._torch.cuda.synchronize()
        return [start.elapsed_time(end) * 1e3 for start, end in self._events[:times]]
