"""Convert a model to ONNX, and verify the result with onnxruntime."""

import json
import logging
import warnings

import numpy as np
import torch
from torch import Tensor, nn

from cilcore.errors import CilError
from cilcore.extras import require_extra
from cilcore.learn.inference.classifier import Classifier
from cilcore.results.model_file import ModelFile

OPSET = 18
TRACE_BATCH_SIZE = 2
VALIDATION_BATCH_SIZE = 5
PROBABILITY_TOLERANCE = 0.01


class _WithProbabilities(nn.Module):
    def __init__(self, classifier: Classifier, temperature: float) -> None:
        super().__init__()
        self.classifier = classifier
        self._temperature = temperature

    def forward(self, images: Tensor) -> Tensor:
        return (self.classifier(images) / self._temperature).softmax(1)


@require_extra("onnx")
def to_onnx(file: ModelFile) -> bytes:
    """Return a serialized fp32 graph from uint8 `images` to `probabilities`, with the labels in its metadata.

    Raises:
        CilError: The export fails, onnxruntime's outputs differ from PyTorch's, or the `onnx` extra is missing.
    """
    import onnxruntime
    import onnxscript  # noqa: F401 (the exporter imports it too late for a clear error)

    card = file.card
    module = _WithProbabilities(Classifier(file, torch.device("cpu"), "fp32"), card.temperature).eval()
    images = _generate_validation_images(card.shape)
    exporter_log = logging.getLogger("torch.onnx")
    level = exporter_log.level
    exporter_log.setLevel(logging.ERROR)
    try:
        with torch.no_grad(), warnings.catch_warnings(action="ignore"):
            expected = module(images).numpy()
            program = torch.onnx.export(
                module,
                (images[:TRACE_BATCH_SIZE],),
                input_names=["images"],
                output_names=["probabilities"],
                dynamic_shapes=({0: "batch"},),
                opset_version=OPSET,
                verbose=False,
            )
        assert program is not None
        for node in program.model.graph.all_nodes():
            node.metadata_props.clear()  # They contain stack traces with local paths.
        metadata = {"labels": card.labels, "class_names": card.names}
        program.model.metadata_props.update({name: json.dumps(value) for name, value in metadata.items()})
        program.model.metadata_props["cilcore"] = card.model_dump_json(exclude={"exemplars", "learning"})
        content = program.model_proto.SerializeToString()
        session = onnxruntime.InferenceSession(content, providers=["CPUExecutionProvider"])
        (actual,) = session.run(None, {"images": images.numpy()})
    except Exception as error:  # The exceptions of the exporter and the runtime have no common base class.
        raise _make_export_error(file, _describe_root_cause(error)) from error
    finally:
        exporter_log.setLevel(level)
    if actual.shape != expected.shape or not np.allclose(actual, expected, rtol=0, atol=PROBABILITY_TOLERANCE):
        raise _make_export_error(file, "onnxruntime's outputs differ from PyTorch's")
    return content


def _generate_validation_images(shape: tuple[int, int, int]) -> Tensor:
    """Return noisy images with coarse structure, since a network may give equal outputs for all pure noise."""
    rng = torch.Generator().manual_seed(0)
    coarse = nn.functional.interpolate(torch.rand(VALIDATION_BATCH_SIZE, shape[2], 4, 4, generator=rng), shape[:2])
    noise = torch.rand(VALIDATION_BATCH_SIZE, *shape, generator=rng)
    return (215 * coarse.permute(0, 2, 3, 1) + 40 * noise).to(torch.uint8).contiguous()


def _describe_root_cause(error: BaseException) -> str:
    return _describe_root_cause(error.__cause__) if error.__cause__ else str(error).strip().partition("\n")[0][:200]


def _make_export_error(file: ModelFile, reason: str) -> CilError:
    return CilError(f"the model of {file.card.arm} cannot be exported to ONNX ({reason}); save it as .safetensors")
