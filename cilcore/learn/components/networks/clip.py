"""CLIP's image encoder from open_clip, with CLIP's preprocessing."""

import copy
from collections.abc import Sequence
from typing import Annotated, Any

import torch
import torch.nn.functional as F
from pydantic import Field
from torch import Tensor, nn

from cilcore.learn.method.clip_weights import ClipModel
from cilcore.learn.parts import Shape, network
from cilcore.spec.clip_models import CLIP_MODELS, DEFAULT_CLIP_NAME, TEST_CLIP_NAME

FILTER_SCALE = 2**22  # Pillow's filter coefficients are fixed-point numbers.
ClipName = Annotated[str, Field(json_schema_extra={"enum": [*CLIP_MODELS]})]


@network("clip", probe={"name": TEST_CLIP_NAME}, normalizes_itself=True, has_text_encoder=True)
class Clip(nn.Module):
    """CLIP's image encoder, by name: frozen with its features computed once, or fine-tuned."""

    model_path = "backbone"
    mean: Tensor
    sd: Tensor
    row_filter: Tensor
    column_filter: Tensor

    def __init__(self, shape: Shape, *, name: ClipName = DEFAULT_CLIP_NAME, frozen: bool = True) -> None:
        super().__init__()
        self.name = name
        model = ClipModel(name, None)
        encoder: Any = model.create_model(pretrained=True).visual
        self.backbone = encoder if frozen else copy.deepcopy(encoder)
        self.size: tuple[int, int] = encoder.image_size
        self._stored_size = shape[:2]
        if frozen:  # No method can read the patch tokens of a frozen network.
            encoder.transformer.resblocks[-1].register_forward_pre_hook(_select_class_token, with_kwargs=True)
            encoder.transformer.resblocks[-1].ln_1_kv = encoder.transformer.resblocks[-1].ln_1
        model.register_hash_hooks(self)
        config = model.get_config()
        self.register_buffer("mean", torch.tensor(config["mean"]).view(3, 1, 1))
        self.register_buffer("sd", torch.tensor(config["std"]).view(3, 1, 1))
        for buffer_name, length in ("row_filter", shape[0]), ("column_filter", shape[1]):
            resized_length = self.size[0] * length // min(shape[:2])
            self.register_buffer(buffer_name, _build_resize_filter(length, resized_length, self.size[0]), False)

    def forward(self, images: Tensor) -> Tensor:
        return self.backbone(self.prepare(images))

    def encode_text(self, texts: Sequence[str]) -> Tensor:
        """Return the pretrained text encoder's embeddings of `texts`, without gradients."""
        return ClipModel(self.name, None).encode_text(texts).to(self.mean.device)

    def prepare(self, images: Tensor) -> Tensor:
        """Resize the shorter side of images with pixels in [0, 1], crop the centre and normalize."""
        if images.shape[2:] == self.size != self._stored_size:  # A fused augmentation has cropped and resized them.
            return (images - self.mean) / self.sd
        pixels = (images.double() * 255).round()
        # Pillow resizes one axis at a time, and rounds each result to 8 bits.
        pixels = (pixels @ self.column_filter + 0.5).floor().clamp(0, 255)
        pixels = (self.row_filter.T @ pixels + 0.5).floor().clamp(0, 255).float()
        return (pixels / 255 - self.mean) / self.sd  # A grey image is broadcast to three channels.


def _build_resize_filter(length: int, resized_length: int, crop_length: int) -> Tensor:
    """Return Pillow's bicubic resize of one axis and a centre crop, as a matrix of shape (`length`, `crop_length`)."""
    identity = torch.eye(length, dtype=torch.float64)[None, None]
    weights = F.interpolate(identity, (length, resized_length), mode="bicubic", antialias=True)[0, 0]
    start = round((resized_length - crop_length) / 2)
    return (weights[:, start : start + crop_length] * FILTER_SCALE).round() / FILTER_SCALE


def _select_class_token(block: nn.Module, args: tuple[Tensor], kwargs: dict[str, Any]) -> tuple[Any, Any]:
    """Make a block compute only the class token, which still attends to every token."""
    (tokens,) = args
    return (tokens[:, :1],), kwargs | {"k_x": tokens, "v_x": tokens}
