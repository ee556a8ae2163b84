from collections.abc import Callable, Iterable

from torch import Tensor

from cilcore.learn.parts import (
    DISJOINT_CLASSES,
    AdapterMethod,
    Architecture,
    Bottleneck,
    Phase,
    Task,
    TaskContext,
    method,
)

TRAINING = {
    "batch_size": 48,
    "base": {"epochs": 20, "lr": 0.01, "schedule": "cosine", "weight_decay": 5e-4},
    "incremental": {"epochs": 0},
}


@method(
    "aper",
    needs_vit=True,
    masks_absent="all",
    refuses_restart=True,
    passes="2 if task else 2 * epochs + 2",
    requires=DISJOINT_CLASSES | {"rebalance != 'finetune'": "the adapters must not change after task 0"},
    overrides={"selector": "none", "head": "cosine", "training": TRAINING},
    search={"training.base.lr": {"low": 1e-3, "high": 0.1, "log": True}, "method.bottleneck": [16, 64, 256]},
)
class Aper(AdapterMethod):
    """Aper: trains adapters on the first task only. Prototypes concatenate the pretrained and adapted features."""

    def __init__(self, architecture: Architecture, *, bottleneck: Bottleneck = 64, merge: bool = True) -> None:
        super().__init__(architecture, bottleneck)
        self.merge = merge

    def grow(self, task: Task) -> None:
        if task.number == 0:
            self.add_adapters()

    def phases(self, task: TaskContext) -> Iterable[Phase]:
        if task.number == 0:
            yield task.phase()

    def branches(self) -> list[Callable[[Tensor], Tensor]]:
        return [self.body, *super().branches()] if self.merge else super().branches()
