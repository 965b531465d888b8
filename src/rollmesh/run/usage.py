"""A run folder's usage.json: what the engine and the learner ran on, and when the engine was sampling."""

from typing import Self

from pydantic import BaseModel, ValidationError

from rollmesh.run.folder import RunFolder, write_json

_FILE = "usage.json"


class Usage(BaseModel):
    engine_devices: list[str] = []
    learner_devices: list[str] = []
    seconds: dict[str, float] = {}
    """By the learner's phase."""
    sampling_seconds: dict[str, float] = {}
    """The part of each phase in which the engine was sampling."""

    @classmethod
    def read(cls, folder: RunFolder) -> Self:
        """Empty for a run that has no such record."""
        try:
            return cls.model_validate_json((folder / _FILE).read_bytes())
        except (OSError, ValidationError):
            return cls()

    def write(self, folder: RunFolder) -> None:
        write_json(folder / _FILE, self.model_dump())

    def add(self, phase: str, seconds: float, sampling_seconds: float) -> None:
        self.seconds[phase] = self.seconds.get(phase, 0) + seconds
        self.sampling_seconds[phase] = self.sampling_seconds.get(phase, 0) + sampling_seconds
