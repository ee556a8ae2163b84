"""Resize a method's stored weights for a larger number of classes."""

import torch
from torch import Tensor

from cilcore.learn.method.state import MethodState
from cilcore.learn.parts import resize_tensor


def expand_weights(stored: dict[str, Tensor], class_count: int, target: MethodState) -> dict[str, Tensor]:
    """Return the `stored` weights of a method with `class_count` classes, resized to the shapes of `target`.

    `target` must have been grown through the same tasks. A buffer is resized only if it has one row per class or one
    value per parameter, because the method's hooks resize the other buffers.
    """
    initial_weights = {name: tensor.cpu() for name, tensor in target.get_all_tensors().items() if name in stored}
    target_class_count = target.method.architecture.classes
    all_parameters = dict(target.method.named_parameters())
    always_stored = target.get_checkpoint_tensors()
    parameter_names = [name for name in all_parameters if name in stored and name in always_stored]
    flat_shapes = [(sum(weights[name].numel() for name in parameter_names),) for weights in (stored, initial_weights)]

    def split_by_parameter(values: Tensor, weights: dict[str, Tensor]) -> list[Tensor]:
        parts = values.split([weights[name].numel() for name in parameter_names])
        return [part.reshape(weights[name].shape) for part, name in zip(parts, parameter_names, strict=True)]

    def expand_tensor(name: str, old: Tensor) -> Tensor:
        if (new := initial_weights.get(name, old)).shape == old.shape or new.dim() != old.dim():
            return old
        changed_sizes = {sizes for sizes in zip(old.shape, new.shape, strict=True) if sizes[0] != sizes[1]}
        if name in all_parameters or changed_sizes == {(class_count, target_class_count)}:
            return resize_tensor(new, old)
        if [old.shape, new.shape] == flat_shapes:
            parts = map(resize_tensor, split_by_parameter(new, initial_weights), split_by_parameter(old, stored))
            return torch.cat([part.flatten() for part in parts])
        return old

    return {name: expand_tensor(name, tensor) for name, tensor in stored.items()}
