"""How each set of a run's devices spent its time."""

from dataclasses import dataclass

from rollmesh.gpus.device_names import CPU
from rollmesh.run.usage import Usage


@dataclass(frozen=True)
class DeviceTime:
    """Seconds on each device of a set. Every second is in exactly one of the five."""

    name: str
    sampling: float
    both: float
    """Sampling and learning at once, as on a shared GPU in an asynchronous run."""
    learning: float
    publishing: float
    idle: float

    @property
    def total(self) -> float:
        return self.sampling + self.both + self.learning + self.publishing + self.idle


def device_times(usage: Usage) -> list[DeviceTime]:
    """For the devices that only sample, those that only learn, and those that do both."""
    engine, learner = set(usage.engine_devices), set(usage.learner_devices)
    sets = [(engine - learner, True, False), (learner - engine, False, True), (engine & learner, True, True)]
    return [_spent(usage, *one) for one in sets if one[0] and sum(usage.seconds.values())]


def _spent(usage: Usage, devices: set[str], samples: bool, learns: bool) -> DeviceTime:
    # The gateway's clock is read a moment after a phase has ended.
    sampled = {
        phase: min(usage.sampling_seconds.get(phase, 0), whole) for phase, whole in usage.seconds.items() if samples
    }
    training = usage.seconds.get("training", 0) if learns else 0
    both = sampled.get("training", 0) if learns else 0
    publishing = usage.seconds.get("publishing", 0) - sampled.get("publishing", 0)
    sampling = sum(sampled.values()) - both
    idle = max(0, sum(usage.seconds.values()) - sampling - training - publishing)
    roles = " and ".join(role for role, has in (("sampler", samples), ("learner", learns)) if has)
    return DeviceTime(f"{_count(devices)}: {roles}", sampling, both, training - both, publishing, idle)


def _count(devices: set[str]) -> str:
    if devices == {CPU}:
        return "CPU"
    kind = "server" if any("://" in device for device in devices) else "GPU"
    return f"{len(devices)} {kind}{'s' if len(devices) > 1 else ''}"
