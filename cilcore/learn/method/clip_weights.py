"""CLIP models from open_clip: their weights, their normalization and their text encoder."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from cilcore.errors import CilError
from cilcore.learn.method.timm_weights import TimmModel, report_download_failure
from cilcore.learn.runtime.seeds import fork_global_rng
from cilcore.spec.clip_models import CLIP_MODELS, TEST_CLIP_NAME

WEIGHTS_FILE = "open_clip_model.safetensors"
TEST_CONFIG = {
    "embed_dim": 16,
    "vision_cfg": {"image_size": 16, "patch_size": 8, "layers": 2, "width": 32, "head_width": 16},
    "text_cfg": {"layers": 1, "width": 8, "heads": 2},
}


class ClipModel(TimmModel):
    """A model of `CLIP_MODELS`, whose weights are downloaded, pinned and exported like those of a timm model."""

    def get_config(self) -> dict[str, Any]:
        """Return open_clip's description of the weights, with `mean`, `std` and possibly `quick_gelu`."""
        import open_clip  # Imported lazily, because it takes seconds.

        if (entry := CLIP_MODELS.get(self.name)) is None:  # A name from a model file is unvalidated.
            raise CilError(f"this version of cilcore has no CLIP model {self.name!r}")
        return open_clip.get_pretrained_cfg(entry.architecture or "ViT-B-16", entry.tag or "openai")

    def create_model(self, pretrained: bool = False, **options: Any) -> nn.Module:
        """Return both encoders. With `pretrained`, their tensors share memory with `get_weights` and are read-only."""
        import open_clip

        quick_gelu = self.get_config().get("quick_gelu", False)
        config = open_clip.get_model_config(CLIP_MODELS[self.name].architecture) or TEST_CONFIG
        with torch.device("meta" if pretrained else "cpu"):
            model = open_clip.CLIP(**config | {"quick_gelu": quick_gelu})
        if pretrained:
            model.load_state_dict(self.get_weights().state, assign=True)
        return model

    def download_state(self) -> tuple[dict[str, Tensor], list[Tensor]]:
        from huggingface_hub import hf_hub_download
        from safetensors.torch import load_file

        self.get_config()
        if self.name == TEST_CLIP_NAME:
            with fork_global_rng(0):
                state = self.create_model().state_dict()
        else:
            with report_download_failure(self.name, "HF_HOME", f"hf download {self.name} {WEIGHTS_FILE}"):
                path = hf_hub_download(self.name, WEIGHTS_FILE)
            state = {name: tensor.float() for name, tensor in load_file(path).items()}
        return state, [state[name] for name in sorted(state)]

    @torch.no_grad()
    def encode_text(self, texts: Sequence[str]) -> Tensor:
        """Return the embeddings of `texts`, computed on the CPU in float32."""
        model: Any = self.create_model(pretrained=True).eval()
        tokens = _load_tokenizer()(list(texts))
        # Attention is causal, so the padding after the end-of-text token, which has the highest id, has no effect.
        length = int(tokens.argmax(1).max()) + 1
        model.positional_embedding = nn.Parameter(model.positional_embedding[:length])
        model.attn_mask = torch.full((length, length), -torch.inf).triu(1)
        return model.encode_text(tokens[:, :length])


@functools.cache
def _load_tokenizer() -> Any:
    import open_clip

    return open_clip.SimpleTokenizer()
