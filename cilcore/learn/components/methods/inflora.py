from collections.abc import Iterable
from typing import Annotated, Any

import torch
import torch.nn.functional as F
from pydantic import Field
from torch import Tensor, nn

from cilcore.learn.parts import MASKED, Architecture, Batch, Phase, TaskContext, VitMethod, method

QKV_LAYERS = "blocks.*.attn.qkv"
PHASE = {"epochs": 20, "lr": 5e-4, "schedule": "quarter_cosine", "weight_decay": 0}
TRAINING = {"optimizer": "adam", "momentum": 0.9, "batch_size": 128, "base": PHASE, "incremental": PHASE}
LR_RANGE = {"low": 1e-4, "high": 1e-2, "log": True}
SEARCH = {
    "training.base.lr": LR_RANGE,
    "training.incremental.lr": LR_RANGE,
    "method.threshold": {"low": 0.8, "high": 0.99},
}


class KeyValueUpdate(nn.Module):
    """The low-rank update B A of a `qkv` layer's keys and values, which share A. Only B trains."""

    def __init__(self, width: int, rank: int) -> None:
        super().__init__()
        self.down = nn.Parameter(torch.zeros(rank, width), requires_grad=False)
        self.up = nn.Parameter(torch.zeros(2 * width, rank))

    def pad_query_rows(self) -> Tensor:
        """Return B for the whole layer, with zeros in the rows of the queries."""
        return F.pad(self.up, (0, 0, self.down.shape[1], 0))

    def forward(self, tokens: Tensor) -> Tensor:
        return F.linear(F.linear(tokens, self.down), self.pad_query_rows())


class InputSubspace(nn.Module):
    """DualGPM: the subspace of a layer's inputs in old tasks, stored as its complement if that has fewer dimensions."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.basis: Tensor = nn.Buffer(torch.empty(width, 0))
        self.is_complement: Tensor = nn.Buffer(torch.tensor(False))

    def project_out(self, columns: Tensor) -> Tensor:
        """Return the components of `columns` that are orthogonal to the subspace."""
        basis = self.basis.to(columns.dtype)
        projection = basis @ (basis.T @ columns)
        return projection if self.is_complement else columns - projection

    def decompose_residual(self, moment: Tensor) -> tuple[Tensor, Tensor]:
        """Return the squared singular values and left singular vectors of the projected `moment`, largest first."""
        residual = self.project_out(moment)
        energies, directions = torch.linalg.eigh(residual @ residual.T)
        return energies.flip(0), directions.flip(1)

    def extend_basis(self, moment: Tensor, threshold: float) -> None:
        """Add directions until the subspace holds the fraction `threshold` of the squared norm of `moment`."""
        energies, directions = self.decompose_residual(moment)
        basis = compute_complement(self.basis) if self.is_complement else self.basis
        width, dimension = basis.shape
        excluded_energies = energies.sum() - energies.cumsum(0) + energies
        count = int((excluded_energies > (1 - threshold) * moment.square().sum()).sum())
        if not dimension:  # The authors' first subspace omits the direction that reaches the threshold.
            count = max(1, count - 1)
        basis = torch.cat([basis, directions[:, : min(count, width - dimension)].float()], dim=1)
        self.is_complement.fill_(2 * basis.shape[1] > width)
        self.basis = compute_complement(basis) if self.is_complement else basis


def compute_complement(basis: Tensor) -> Tensor:
    """Return an orthonormal basis of the orthogonal complement of the columns of `basis`."""
    return torch.linalg.qr(basis, mode="complete").Q[:, basis.shape[1] :].contiguous()


@method(
    "inflora",
    needs_training=True,
    needs_vit=True,
    needs_task_count=True,
    refuses_restart=True,
    masks_absent="all",
    passes="2 * epochs + 2",
    requires={"method.rank <= network.feature_count": "the rows of A are orthogonal directions of the tokens"},
    overrides={"selector": "none", "training": TRAINING},
    search=SEARCH,
)
class InfLora(VitMethod):
    """InfLoRA: each task's low-rank update of keys and values reads only directions that old tasks' inputs lack."""

    def __init__(
        self,
        architecture: Architecture,
        *,
        rank: Annotated[int, Field(ge=1, le=256)] = 10,
        threshold: Annotated[float, Field(gt=0, lt=1)] = 0.95,
    ) -> None:
        super().__init__(architecture)
        self.rank = rank
        self.threshold = threshold
        self.subspaces: Any = nn.ModuleList(InputSubspace(self.body.width) for _ in self.body.blocks)
        self.backbone.add_parallel(QKV_LAYERS, lambda layer: KeyValueUpdate(layer.in_features, self.rank))

    @torch.no_grad()
    def begin_task(self, task: TaskContext) -> None:
        """Merge the previous task's update, and set A to the new inputs' main directions outside the old subspace."""
        weights = self.backbone.get_weights(QKV_LAYERS)
        updates: dict[str, Any] = self.backbone.get_parallel(QKV_LAYERS)
        for subspace, (name, moment) in zip(self.subspaces, self.compute_input_moments(task).items(), strict=True):
            (update,) = updates[name]
            weights[name].addmm_(update.pad_query_rows(), update.down)
            update.up.zero_()
            _, directions = subspace.decompose_residual(moment)
            # The second projection matters only if the residual's rank is below `rank`.
            update.down.copy_(subspace.project_out(directions[:, : self.rank]).T / 3**0.5)

    def phases(self, task: TaskContext) -> Iterable[Phase]:
        """Train, and then undo any weight decay of the head's rows for classes without training images."""
        is_absent = torch.bincount(task.training_images.labels, minlength=self.architecture.classes) == 0
        saved_rows = [(rows, rows[is_absent]) for rows in (self.head.weight.detach(), self.head.bias.detach())]
        yield task.phase()
        for rows, values in saved_rows:
            rows[is_absent] = values

    def loss(self, batch: Batch) -> Tensor:
        features, logits = self(batch.images)
        return batch.loss(features, logits.masked_fill(batch.class_counts == 0, MASKED))

    @torch.no_grad()
    def end_task(self, task: TaskContext) -> None:
        threshold = self.threshold + (1 - self.threshold) * task.number / task.task_count
        for subspace, moment in zip(self.subspaces, self.compute_input_moments(task).values(), strict=True):
            subspace.extend_basis(moment, threshold)

    def compute_input_moments(self, task: TaskContext) -> dict[str, Tensor]:
        """Return the sum of x xᵀ over each `qkv` layer's input tokens, for the new images as training sees them."""
        moments = dict[str, Tensor]()
        self.train()  # Disables the network's evaluation crop.
        with self.backbone.capture(inputs=QKV_LAYERS) as captured:
            for images, _ in task.batches(task.new_images, task.recipe.training.batch_size):
                self(images)
                for name, inputs in captured.inputs.items():
                    tokens = inputs.flatten(0, 1).float()
                    moments[name] = moments.get(name, 0) + (tokens.T @ tokens).double()
        self.eval()
        return moments
