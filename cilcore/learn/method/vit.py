"""A frozen timm vision transformer that accepts a method's prompts, prefixes and adapters."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from cilcore.errors import CilError
from cilcore.learn.kernels.cpu_layers import should_fuse_attention
from cilcore.learn.kernels.eligibility import exposes_attention_weights, has_hooks, is_customized
from cilcore.learn.method.base import Architecture, Method
from cilcore.learn.method.block_runner import active_block_runner
from cilcore.spec.network_sizes import describe_unsupported_vit

# Prefixes of tensor names up to release 0.3.0, and their current names in timm's model.
_RENAMED_PREFIXES = {"body.blocks.": "blocks.", "body.norm.0.": "norm.", "body.norm.1.": "fc_norm."}
_FULL_LENGTH_LAYERS = "norm1", "attn", "attn.qkv", "attn.k_norm"


class Vit(nn.Module):
    """Runs the layers of a timm `VisionTransformer`. Prefixes and adapters belong to the method, and are arguments.

    The model keeps timm's module tree, and the hooks and replacements of its modules apply in every call.

    Args:
        network: The `timm` network component.

    Attributes:
        width: The width of a token.
        depth: The number of blocks.

    Raises:
        CilError: If the backbone is not a plain `VisionTransformer` with a class token and standard blocks.
    """

    model_path = "network.backbone"

    def __init__(self, network: Any) -> None:
        super().__init__()
        model: Any = getattr(network, "backbone", None)
        if (family := classify_backbone(model)) != "vit":
            raise CilError(describe_unsupported_vit("this method", "the network", family))
        self.network = network
        self.width: int = model.embed_dim
        self.depth = len(model.blocks)

    @property
    def blocks(self) -> nn.Sequential:
        return self.network.backbone.blocks

    def forward(self, images: Tensor, adapters: Sequence[nn.Module] = ()) -> Tensor:
        """Compute the features of the class token.

        Args:
            images: Network input, of shape (N, channels, image height, image width).
            adapters: As for `encode`.

        Returns:
            Features of shape (N, `width`).
        """
        model = self.network.backbone
        if not any(has_hooks(module) for module in (self.network, model)) and not self._has_customized_head():
            return self.encode(self.tokens(images), adapters=adapters)[:, 0]
        with _override_forward(self.blocks, partial(self._run_blocks, {}, adapters, None)):
            return self.network(images)

    def tokens(self, images: Tensor) -> Tensor:
        """Compute the input of the first block.

        Args:
            images: Network input, of shape (N, channels, image height, image width).

        Returns:
            The class token and then the patches, with position embeddings added, of shape (N, token count, `width`).
        """
        model = self.network.backbone
        patches = model.patch_embed(self.network.prepare(images))
        return model.norm_pre(model.patch_drop(model._pos_embed(patches)))

    def encode(
        self,
        tokens: Tensor,
        *,
        prefixes: Mapping[int, Tensor] | None = None,
        adapters: Sequence[nn.Module] = (),
        keep: int = 1,
    ) -> Tensor:
        """Apply all blocks and the final norm.

        Args:
            tokens: The input of the first block, of shape (N, token count, `width`).
            prefixes: Additional attention keys and values by block index, each of shape (N, 2, length, `width`).
            adapters: No modules, or one for each block. It receives the tokens after attention, and its output is added
                to that of the MLP.
            keep: The number of leading tokens to return. The last block computes no others, unless a hook or a replaced
                module would receive them.

        Returns:
            Tokens of shape (N, `keep`, `width`).

        Raises:
            CilError: If a prefix or an adapter is for a block that does not exist, or for a replaced module.
        """
        if prefixes and max(prefixes) >= len(self.blocks):
            raise CilError(f"a prefix is for block {max(prefixes)}, but the network has only {len(self.blocks)} blocks")
        model = self.network.backbone
        query_count = None if self._needs_all_tokens() else keep
        tokens = _call_module(self.blocks, partial(self._run_blocks, prefixes or {}, adapters, query_count), tokens)
        return model.fc_norm(model.norm(tokens)[:, :keep])

    def _run_blocks(
        self, prefixes: Mapping[int, Tensor], adapters: Sequence[nn.Module], query_count: int | None, tokens: Tensor
    ) -> Tensor:
        for index, block in enumerate(self.blocks):
            prefix = prefixes.get(index)
            adapter = adapters[index] if adapters else None
            if _is_standard(block, "Block"):
                count = query_count if index == len(self.blocks) - 1 else None
                tokens = _call_module(block, partial(_run_block, block, prefix, adapter, count), tokens)
            elif prefix is None and adapter is None:
                tokens = block(tokens)
            else:
                raise CilError(f"blocks.{index} was replaced, so it cannot take a prefix or an adapter")
        return tokens

    def _has_customized_head(self) -> bool:
        model = self.network.backbone
        return any(is_customized(module) for module in (model.fc_norm, model.head_drop, model.head))

    def _needs_all_tokens(self) -> bool:
        """Return whether a method customized a module that follows the last block's keys and values."""
        block: Any = self.blocks[-1]
        if not (_is_standard(block, "Block") and _is_standard(block.attn, "Attention")):
            return True
        children = (*block.named_children(), *((f"attn.{name}", m) for name, m in block.attn.named_children()))
        layers = [self.network.backbone.norm, *(m for name, m in children if name not in _FULL_LENGTH_LAYERS)]
        return any(has_hooks(m) for m in (self.blocks, block, block.attn)) or any(is_customized(m) for m in layers)


class VitMethod(Method):
    """A method whose `body` is a frozen `Vit`, which checkpoints omit. Register a subclass with `needs_vit=True`.

    Args:
        architecture: As for `Method`.

    Raises:
        CilError: If `Vit` does not support the spec's network.
    """

    body: Vit

    def __init__(self, architecture: Architecture) -> None:
        super().__init__(architecture)
        self.body = Vit(self.body)
        # The enclosing network still follows `train` and `eval`, because it crops only evaluation images.
        self.freeze(self.body.network.backbone)


def upgrade_tensor_name(name: str) -> str:
    """Return the current name of a tensor that a `VitMethod` of any release stored."""
    for old_prefix, new_prefix in _RENAMED_PREFIXES.items():
        if name.startswith(old_prefix):
            return f"body.{Vit.model_path}.{new_prefix}{name.removeprefix(old_prefix)}"
    return name


def _is_standard(module: nn.Module, class_name: str) -> bool:
    """Return whether `module` has the `forward` of timm's class `class_name`."""
    module_type = type(module)
    is_timm_class = module_type.__name__ == class_name and module_type.__module__.startswith("timm.")
    return is_timm_class and "forward" not in vars(module)


@contextmanager
def _override_forward(module: nn.Module, forward: Callable[[Tensor], Tensor]) -> Iterator[None]:
    vars(module)["forward"] = forward
    try:
        yield
    finally:
        del vars(module)["forward"]


def _call_module(module: nn.Module, forward: Callable[[Tensor], Tensor], tokens: Tensor) -> Tensor:
    """Call `forward` instead of `module.forward`, between the hooks of `module`."""
    if not has_hooks(module):
        return forward(tokens)
    with _override_forward(module, forward):
        return module(tokens)


def _run_block(block: Any, *arguments: Any) -> Tensor:
    if (runner := active_block_runner.get()) is None:
        return _compute_block(block, *arguments)
    parents = [module for module, name in ((block.attn, "Attention"), (block.mlp, "Mlp")) if _is_standard(module, name)]
    layers = [
        layer for parent in parents for layer in parent.children() if type(layer) is nn.Linear and not has_hooks(layer)
    ]
    return runner.run_block(layers, _compute_block, block, *arguments)


def _compute_block(
    block: Any, prefix: Tensor | None, adapter: nn.Module | None, query_count: int | None, tokens: Tensor
) -> Tensor:
    if _is_standard(block.attn, "Attention"):
        attend = partial(_compute_attention, block.attn, prefix, query_count)
        attended = _call_module(block.attn, attend, block.norm1(tokens))
    elif prefix is None:
        attended = block.attn(block.norm1(tokens))
    else:
        raise CilError("an attention module was replaced, so its block cannot take a prefix")
    tokens = tokens[:, :query_count] + block.drop_path1(block.ls1(attended))
    mlp_output = block.drop_path2(block.ls2(block.mlp(block.norm2(tokens))))
    return tokens + (mlp_output if adapter is None else mlp_output + adapter(tokens))


def _compute_attention(attention: Any, prefix: Tensor | None, query_count: int | None, tokens: Tensor) -> Tensor:
    """Compute timm's attention with an optional key-value `prefix`, for the first `query_count` tokens only."""

    def split_heads(rows: Tensor) -> Tensor:
        return rows.unflatten(2, (attention.num_heads, -1)).transpose(1, 2)

    queries, keys, values = attention.qkv(tokens).chunk(3, dim=2)
    if prefix is not None:
        prefix_keys, prefix_values = prefix.to(keys.dtype).unbind(1)
        keys = torch.cat([prefix_keys, keys], 1)
        values = torch.cat([prefix_values, values], 1)
    queries = attention.q_norm(split_heads(queries[:, :query_count]))
    keys = attention.k_norm(split_heads(keys))
    if should_fuse_attention(queries) and not exposes_attention_weights(attention):
        dropout = getattr(attention.attn_drop, "p", 0.0) if attention.training else 0.0
        attended = F.scaled_dot_product_attention(queries, keys, split_heads(values), dropout_p=dropout)
    else:
        attended = attention.attn_drop(((attention.scale * queries) @ keys.mT).softmax(3)) @ split_heads(values)
    return attention.proj_drop(attention.proj(attention.norm(attended.transpose(1, 2).flatten(2))))


def classify_backbone(model: Any) -> str:
    """Return `vit` if `Vit` supports the model, or else a key of `VIT_INCOMPATIBILITIES`."""
    from timm.models import vision_transformer as vit  # Imported lazily, because it takes seconds.

    if type(model) is not vit.VisionTransformer:
        return "distilled" if isinstance(model, vit.VisionTransformer) and hasattr(model, "dist_token") else "other"
    if model.global_pool != "token":
        return "pooled"
    has_standard_blocks = all(
        type(block) is vit.Block and type(block.attn) is vit.Attention and not getattr(block.attn, "gate", None)
        for block in model.blocks
    )
    return "vit" if has_standard_blocks else "custom_blocks"
