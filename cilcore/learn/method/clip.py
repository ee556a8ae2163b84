"""The base class of methods that classify by the similarity of CLIP's image and text embeddings."""

from collections.abc import Sequence
from typing import Annotated

import torch
import torch.nn.functional as F
from pydantic import Field
from torch import Tensor, nn

from cilcore.errors import CilError
from cilcore.learn.method.base import Architecture, Method
from cilcore.learn.method.clip_weights import ClipModel
from cilcore.learn.method.task import TaskContext

PromptTemplate = Annotated[str, Field(max_length=200, pattern=r"\{\}")]
"""The option type of a prompt, in which the class name replaces `{}`."""


class ClipMethod(Method):
    """A method whose head is CLIP's embedding of one prompt per class.

    Register a subclass with `needs_text_encoder=True` and `needs_class_names=True`.

    Args:
        architecture: As for `Method`.
        template: The prompt, in which the class name replaces `{}`.

    Attributes:
        head: A frozen layer whose rows are the unit embeddings of the prompts. `begin_task` sets those of new classes.
        logit_scale: The factor by which CLIP multiplies cosines.

    Raises:
        CilError: If the network is not `clip`.
    """

    def __init__(self, architecture: Architecture, template: str) -> None:
        super().__init__(architecture)
        self.template = template
        self.logit_scale = float(self._get_clip_model().get_weights().state["logit_scale"].exp())
        self.head = nn.Linear(self.feature_count, architecture.classes)
        for parameter in self.head.parameters():
            nn.init.zeros_(parameter)
        self.freeze(self.head)
        self.freeze(self.body)

    def encode_text(self, texts: Sequence[str]) -> Tensor:
        """Run the pretrained text encoder without gradients. Call it in a task hook, not in `loss`.

        Args:
            texts: K texts. Tokens beyond CLIP's context length are dropped.

        Returns:
            Unnormalized embeddings of shape (K, D), on the method's device.
        """
        return self._get_clip_model().encode_text(texts).to(self.head.weight.device)

    @torch.no_grad()
    def begin_task(self, task: TaskContext) -> None:
        if prompts := [self.template.replace("{}", name) for name in task.class_names[task.new.start :]]:
            self.head.weight[task.new.start : task.new.stop] = F.normalize(self.encode_text(prompts))

    def classify(self, features: Tensor) -> Tensor:
        return self.logit_scale * self.head(F.normalize(features))

    def _get_clip_model(self) -> ClipModel:
        network = self.architecture.network
        model = ClipModel.from_network(network) if network else self.architecture.frozen_weights
        if not isinstance(model, ClipModel):
            raise CilError(f"{type(self).__name__} needs the `clip` network; register it with needs_text_encoder=True")
        return model
