"""Holds the results of a run, and gives their JSON form."""

from dataclasses import asdict, dataclass, field
from typing import Any

from tensorxfer.bench._machine import Machine
from tensorxfer.bench._output import timestamp
from tensorxfer.bench._sender import Result

JSON_VERSION = 1  # rises when a field goes or changes its meaning, not when one is added


@dataclass
class Report:
    sender: Machine
    receiver: Machine
    settings: dict[str, Any]
    started: str = field(default_factory=timestamp)
    results: list[Result] = field(default_factory=list)
    skipped: list[str] = field(default_factory=list)
    error: str | None = None
    notes: list[str] = field(default_factory=list)

    @property
    def title(self) -> str:
        hosts = f"from {self.sender.host} to {self.receiver.host}"
        if self.sender.host == self.receiver.host:
            hosts = f"two processes on {self.sender.host}"
        tensors = f"{self.settings['library']} tensors"
        if self.sender.gpu or self.receiver.gpu:
            tensors += f" from {self.sender.device} to {self.receiver.device}"
        return f"tensorxfer {self.sender.tensorxfer}, {tensors}, {hosts}"

    @property
    def fastest(self) -> Result:
        return max(self.results, key=lambda result: result.gbps)

    def document(self) -> dict[str, Any]:
        return {"format": "tensorxfer-bench", "version": JSON_VERSION, **asdict(self)}
