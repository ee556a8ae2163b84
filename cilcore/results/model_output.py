"""Write a model to a user's path, without replacing any file that cannot be exported again."""

from pathlib import Path

from cilcore.artifacts import write_atomically
from cilcore.errors import InvalidInput
from cilcore.results.model_file import CARD_METADATA_KEY, ModelCard, is_onnx, read_card


def write_model(output: Path, content: bytes, card: ModelCard) -> None:
    """Write `content`, the model of `card` as safetensors or ONNX, to `output`."""
    if not (output.is_file() and output.stat().st_size == len(content) and output.read_bytes() == content):
        check_replaceable(output, card)
        write_atomically(output, content)


def check_replaceable(output: Path, card: ModelCard) -> None:
    """Raise `InvalidInput` if writing the model of `card`, or a descendant of it, to `output` would lose a model."""
    if not (output.is_file() and output.stat().st_size):
        return
    if (existing := _read_existing_card(output)) is None:
        message = "exists, and is not a model that this version of cilcore can read"
    else:
        # An export that cannot learn is superseded by a model with all of its steps, as when a deployment is updated.
        is_superseded = existing.get_resume_obstacle() and card.steps[: len(existing.steps)] == existing.steps
        if len(existing.steps) <= 1 or is_superseded:
            return
        message = f"holds a model that learned from {existing.steps[-1].source!r} after its run, and cannot be rebuilt"
    raise InvalidInput(str(output), f"{message}, so it is never overwritten; give another name, or delete it first")


def _read_existing_card(file: Path) -> ModelCard | None:
    if not is_onnx(file):
        try:
            return read_card(file)
        except InvalidInput:
            return None

    import onnx
    from google.protobuf.message import DecodeError

    try:
        metadata = {entry.key: entry.value for entry in onnx.load_from_string(file.read_bytes()).metadata_props}
        return ModelCard.model_validate_json(metadata[CARD_METADATA_KEY])
    except DecodeError, KeyError, ValueError:
        return None
