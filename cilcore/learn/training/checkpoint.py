"""A task's weights, exemplar indices and record as one safetensors file, without pickle."""

from dataclasses import dataclass, field
from functools import cached_property

import torch
from torch import Tensor

from cilcore.learn.data.images import SampleIndex
from cilcore.learn.training.conversion import convert_to_arrays, convert_to_tensors
from cilcore.results.arrays import compute_checksum, dump_checksummed_arrays, load_checksummed_arrays
from cilcore.results.model_file import EXTRAS_PREFIX, WEIGHTS_PREFIX, filter_by_prefix
from cilcore.results.records import TaskRecord

MEMORY_PREFIX = "memory."


@dataclass
class Checkpoint:
    weights: dict[str, Tensor]
    memory: SampleIndex
    record: TaskRecord
    extras: dict[str, Tensor] = field(default_factory=dict)
    """The training set's class counts and, after the last task, the other tensors that prediction needs."""
    predecessor: int | None = None
    """The `digest` of the checkpoint that this one was trained from. None in checkpoints of release 0.2.0."""

    def __post_init__(self) -> None:
        self.weights = _copy_to_cpu(self.weights)  # Training continues to modify the originals.

    @cached_property
    def digest(self) -> int:
        """A checksum of the weights and the exemplar memory, which are the inputs of the next task."""
        return compute_checksum(convert_to_arrays(self._get_state_tensors()))

    def _get_state_tensors(self) -> dict[str, Tensor]:
        memory = _copy_to_cpu({MEMORY_PREFIX + name: t for name, t in self.memory._asdict().items() if t is not None})
        return {WEIGHTS_PREFIX + name: tensor for name, tensor in self.weights.items()} | memory

    def to_bytes(self) -> bytes:
        tensors = self._get_state_tensors() | _copy_to_cpu(
            {EXTRAS_PREFIX + name: tensor for name, tensor in self.extras.items()}
        )
        if self.predecessor is not None:
            tensors["predecessor"] = torch.tensor(self.predecessor)
        tensors["record"] = torch.frombuffer(bytearray(self.record.model_dump_json().encode()), dtype=torch.uint8)
        return dump_checksummed_arrays(convert_to_arrays(tensors))

    @classmethod
    def from_bytes(cls, content: bytes | None, device: torch.device) -> Checkpoint | None:
        """Parse a checkpoint, with its exemplar memory on `device`. Return None if `content` is missing or corrupt."""
        if not (tensors := convert_to_tensors(load_checksummed_arrays(content))):
            return None
        return cls(
            filter_by_prefix(WEIGHTS_PREFIX, tensors),
            SampleIndex(
                **{name: tensor.to(device) for name, tensor in filter_by_prefix(MEMORY_PREFIX, tensors).items()}
            ),
            TaskRecord.model_validate_json(tensors["record"].numpy().tobytes()),
            filter_by_prefix(EXTRAS_PREFIX, tensors),
            int(tensors["predecessor"]) if "predecessor" in tensors else None,
        )


def _copy_to_cpu(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    return {name: t.detach().to("cpu", memory_format=torch.contiguous_format, copy=True) for name, t in tensors.items()}
