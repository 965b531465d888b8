"""The device that is being measured, its clock, and the sizes that suit it."""

import statistics
import time
from dataclasses import dataclass

import torch
import transformers

# Dense bfloat16, from NVIDIA's data sheets, by a part of the device's name. The first that fits counts.
PEAK_TFLOPS = {"H100 PCIe": 756, "H100 NVL": 835, "H200 NVL": 835, "H100": 989, "H200": 989, "A100": 312}
_LARGE_GPU = 75e9


@dataclass(frozen=True)
class Bench:
    device: torch.device

    @classmethod
    def here(cls) -> "Bench":
        return cls(torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu"))

    @property
    def toy(self) -> bool:
        return self.device.type == "cpu"

    @property
    def name(self) -> str:
        return "CPU, at toy sizes" if self.toy else torch.cuda.get_device_name(self.device)

    @property
    def large(self) -> bool:
        """Whether a whole 4B model can train here."""
        return not self.toy and torch.cuda.get_device_properties(self.device).total_memory >= _LARGE_GPU

    def describe(self) -> dict:
        versions = {"torch": torch.__version__, "cuda": torch.version.cuda, "transformers": transformers.__version__}
        return {"device": self.name, **versions}

    def tokens(self, count: int) -> int:
        return max(2, count // 200) if self.toy else count

    def share_of_peak(self, flops: float, seconds: float) -> float | None:
        peak = next((tflops for part, tflops in PEAK_TFLOPS.items() if part in self.name), None)
        return peak and flops / seconds / (peak * 1e12)

    def seconds(self, work, repeats: int = 1) -> float:
        """The median. The caller warms up."""
        taken = []
        for _ in range(repeats):
            self._finish()
            started = time.perf_counter()
            work()
            self._finish()
            taken.append(time.perf_counter() - started)
        return statistics.median(taken)

    def peak_gigabytes(self) -> float | None:
        """The most that torch had allocated since this was last asked."""
        if self.toy:
            return None
        peak = torch.cuda.max_memory_allocated(self.device)
        torch.cuda.reset_peak_memory_stats(self.device)
        return peak / 1e9

    def _finish(self) -> None:
        if not self.toy:
            torch.cuda.synchronize(self.device)
