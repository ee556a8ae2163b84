"""Load a timm backbone's weights from a stored safetensors file."""

import sys
from typing import Any

from torch import Tensor

from cilcore.artifacts import ArtifactStore
from cilcore.data.samples import format_truncated_list
from cilcore.data.weights_store import WeightsStore
from cilcore.errors import CilError
from cilcore.settings import Settings


def read_stored_tensors(content_hash: str) -> dict[str, Tensor]:
    from safetensors.torch import load

    return load(WeightsStore(ArtifactStore(Settings.from_environment().artifacts_url)).read_content(content_hash))


def load_backbone_tensors(backbone: Any, name: str, tensors: dict[str, Tensor]) -> None:
    """Load `tensors`, except a classifier's, into the timm model `backbone`. Raise `CilError` unless all match."""
    import timm

    prefix = f"network.weights does not match {name}"
    tensors = timm.models.clean_state_dict(tensors)
    # timm's filter renames the tensors of the authors' checkpoints, and resamples position embeddings.
    if convert_tensors := getattr(sys.modules[type(backbone).__module__], "checkpoint_filter_fn", None):
        try:
            tensors = convert_tensors(tensors, backbone)
        except Exception as error:
            raise CilError(f"{prefix}: timm cannot convert its tensors ({type(error).__name__}: {error})") from error
    expected = backbone.state_dict()
    classifier = backbone.pretrained_cfg.get("classifier") or ()
    classifier_names = [classifier] if isinstance(classifier, str) else classifier
    problems = {
        "missing": [key for key in expected if key not in tensors and not key.endswith("num_batches_tracked")],
        "unexpected": [
            key for key in tensors if key not in expected and key.rpartition(".")[0] not in classifier_names
        ],
        "of another shape": [key for key in expected if key in tensors and tensors[key].shape != expected[key].shape],
    }
    if descriptions := [
        f"{len(keys)} {kind} ({format_truncated_list(keys)})" for kind, keys in problems.items() if keys
    ]:
        raise CilError(f"{prefix}; its tensors: {'; '.join(descriptions)}")
    backbone.load_state_dict({key: tensors.get(key, tensor) for key, tensor in expected.items()})
