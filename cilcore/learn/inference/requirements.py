"""A model file's external dependencies: its components' code, and backbone weights that it does not contain."""

from collections.abc import Iterable

import torch

from cilcore.errors import CilError, InvalidInput
from cilcore.learn.method.timm_weights import PretrainedWeights, TimmModel
from cilcore.learn.plugins import registry
from cilcore.learn.training.conversion import convert_to_arrays, convert_to_tensors
from cilcore.results.model_file import BACKBONE_PREFIX, ModelFile, add_prefix, filter_by_prefix


def check_components(tags: Iterable[str], model_name: str, allow_changed: bool) -> None:
    """Validate that the components that a model requires are registered.

    Args:
        tags: Components as `role:kind@version`.
        model_name: The `field` of the error.
        allow_changed: Accept a plug-in whose version differs from its tag.

    Raises:
        InvalidInput: A component is not registered, or a plug-in has changed.
    """
    loaded = {f"{role}:{kind}": component for (role, kind), component in registry.REGISTERED.items()}
    for tag in tags:
        key, _, version = tag.rpartition("@")
        component_name = key.replace(":", " ", 1)
        if key not in loaded:
            hint = "pass its file with --plugin or `plugins`" if "+" in version else "upgrade cilcore"
            raise InvalidInput(model_name, f"requires the {component_name}; {hint}")
        # A built-in's version only distinguishes runs: its stored tensors stay compatible. The suffix after a
        # plug-in's hash marks a change in the engine, not in the plug-in.
        expected_version = version.partition(".")[0]
        actual_version = loaded[key].entry.version.partition(".")[0]
        if expected_version != actual_version and not (loaded[key].built_in or allow_changed):
            message = f"the {component_name} has changed since training ({expected_version} to {actual_version})"
            hint = "if the edit does not affect its outputs, pass --allow-changed or `allow_changed=True`"
            raise InvalidInput(model_name, f"{message}; {hint}")


def ensure_backbone(file: ModelFile) -> ModelFile:
    """Return `file` with its pretrained backbone weights, downloading them if absent, as in files of release 0.2.0."""
    if not (file.lacks_backbone and (model := TimmModel.from_network(file.card.network))):
        return file
    try:
        state, sha256 = model.get_weights()
    except OSError as error:
        message = f"the model lacks its backbone's weights: {error}"
        raise CilError(f"{message}; or add them there with `cil model OLD -o NEW`") from error
    if file.card.backbone:
        model.validate_hash(bytes.fromhex(file.card.backbone), "the model file", "train again with --fresh")
    arrays = add_prefix(BACKBONE_PREFIX, convert_to_arrays(state))
    return ModelFile(file.card.model_copy(update={"backbone": sha256.hex()}), file.arrays | arrays)


def get_backbone_weights(file: ModelFile) -> PretrainedWeights | None:
    return (
        PretrainedWeights(get_tensors(BACKBONE_PREFIX, file), bytes.fromhex(file.card.backbone))
        if file.card.backbone
        else None
    )


def get_tensors(prefix: str, file: ModelFile, device: torch.device | str = "cpu") -> dict[str, torch.Tensor]:
    """Return the arrays whose names start with `prefix` as tensors. On the CPU they share memory with `file`."""
    return {
        name: tensor.to(device) for name, tensor in convert_to_tensors(filter_by_prefix(prefix, file.arrays)).items()
    }
