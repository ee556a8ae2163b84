"""A backbone from timm, with the resizing and normalisation that it expects."""

from typing import Annotated, Literal

import torch
import torch.nn.functional as F
from pydantic import Field
from torch import Tensor, nn

from cilcore.learn.kernels.cpu_layers import should_fuse_attention
from cilcore.learn.kernels.eligibility import exposes_attention_weights
from cilcore.learn.method.timm_weights import TimmModel
from cilcore.learn.parts import Shape, network
from cilcore.spec.fields import omit_from_key_if
from cilcore.spec.weights import PinnedWeights, get_weights_hash

# Submission accepts only names in timm's registry: the `hf-hub:` and `local-dir:` forms would refer to a URL or a path.
ModelName = Annotated[str, Field(max_length=200)]
Mean = Annotated[float, Field(ge=0, le=1)]
StandardDeviation = Annotated[float, Field(ge=1e-3, le=1e3)]
CropFraction = Annotated[float, Field(ge=0.25, le=1)]


@network(
    "timm",
    probe={"pretrained": False, "size": 32},
    normalizes_itself=True,
    requires={"network.pretrained or not network.weights": "pretrained: false would discard the weights"},
)
class Timm(nn.Module):
    """A backbone from timm, by name: fine-tuned, or frozen with its features computed once.

    A method that changes the backbone's forward pass calls `prepare`, and then the layers of `backbone`.
    """

    model_path = "backbone"
    mean: Tensor
    sd: Tensor

    def __init__(
        self,
        shape: Shape,
        *,
        name: ModelName = "resnet18.a1_in1k",
        pretrained: bool = True,
        frozen: bool = False,
        size: Annotated[int, Field(ge=8, le=1024)] | None = None,
        interpolation: Annotated[Literal["model", "bilinear", "bicubic"], omit_from_key_if("bilinear")] = "bilinear",
        crop: Annotated[CropFraction | Literal["model"] | None, omit_from_key_if(None)] = None,
        mean: Annotated[Mean | tuple[Mean, Mean, Mean] | Literal["model"], omit_from_key_if("model")] = "model",
        sd: Annotated[
            StandardDeviation | tuple[StandardDeviation, StandardDeviation, StandardDeviation] | Literal["model"],
            omit_from_key_if("model"),
        ] = "model",
        weights: Annotated[PinnedWeights | None, omit_from_key_if(None)] = None,
    ) -> None:
        import timm  # Imported lazily, because it takes seconds.

        super().__init__()
        model = TimmModel(name.removeprefix("timm/"), size, get_weights_hash(weights))
        self.backbone = model.create_model()
        if pretrained:
            self.backbone.load_state_dict(model.get_weights().state)
            model.register_hash_hooks(self)
        self._fused_attention_names = {
            name for name, module in self.backbone.named_modules() if getattr(module, "fused_attn", False)
        }

        data_config = timm.data.resolve_model_data_config(self.backbone)
        self.size = (size, size) if size else tuple(data_config["input_size"][1:])
        self._stored_size = shape[:2]
        self.interpolation = data_config["interpolation"] if interpolation == "model" else interpolation
        self.crop: float | None = min(1.0, data_config["crop_pct"]) if crop == "model" else crop
        self.keeps_aspect = crop is not None and not (crop == "model" and data_config["crop_mode"] == "squash")
        for buffer_name, option, default in (("mean", mean, data_config["mean"]), ("sd", sd, data_config["std"])):
            values = torch.tensor(default if option == "model" else option, dtype=torch.float32)
            self.register_buffer(buffer_name, values.expand(len(default)).reshape(-1, 1, 1).clone())

    def forward(self, images: Tensor) -> Tensor:
        use_fused_attention = should_fuse_attention(images) or not torch.is_grad_enabled()  # Only backward is slow.
        for name, module in self.backbone.named_modules():
            if name in self._fused_attention_names and type(module).__module__.startswith("timm."):
                module.fused_attn = use_fused_attention and not exposes_attention_weights(module)
        return self.backbone(self.prepare(images))

    def prepare(self, images: Tensor) -> Tensor:
        """Resize and normalize pixels in [0, 1]. The centre crop is skipped in training, where augmentation crops."""
        if images.shape[2:] == self.size != self._stored_size:  # A fused augmentation has cropped and resized them.
            return (images - self.mean) / self.sd
        crop_fraction = 1.0 if self.training or self.crop is None else self.crop
        height, width = (int(side / crop_fraction) for side in self.size)
        if self.keeps_aspect:
            rows, columns = images.shape[2:]
            covering_height = max(height, width * rows // columns)
            width = max(width, height * columns // rows)
            height = covering_height
        if images.shape[2:] != (height, width):
            # PyTorch's bicubic filter matches Pillow's, which pretraining used, only with `antialias`.
            antialias = self.interpolation == "bicubic" or images.shape[2] > height
            images = F.interpolate(images.float(), (height, width), mode=self.interpolation, antialias=antialias)
            images = images.clamp(0, 1)  # A bicubic filter overshoots at edges.
        top = round((height - self.size[0]) / 2)
        left = round((width - self.size[1]) / 2)
        images = images[:, :, top : top + self.size[0], left : left + self.size[1]]
        return (images - self.mean) / self.sd  # A grey image is broadcast to three channels.
