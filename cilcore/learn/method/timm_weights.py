"""Download of pretrained timm weights, and the hash that rejects artifacts computed with different weights."""

import functools
import hashlib
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from cilcore.errors import CilError
from cilcore.learn.method.file_weights import load_backbone_tensors, read_stored_tensors
from cilcore.learn.runtime.seeds import fork_global_rng
from cilcore.spec.recipe import ComponentConfig
from cilcore.spec.weights import get_weights_hash

DOWNLOAD_CACHE_SIZE = 2
WEIGHTS_HASH_KEY = "weights_hash"
POLL_SECONDS = 0.05


class DownloadError(CilError, OSError):
    """The weights are not cached, and the download failed. A retry may succeed."""


class PretrainedWeights(NamedTuple):
    state: dict[str, Tensor]
    sha256: bytes


_WEIGHTS_OVERRIDE: ContextVar[PretrainedWeights | None] = ContextVar("supplied", default=None)
_PINNED_WEIGHTS: ContextVar[tuple[TimmModel, PretrainedWeights] | None] = ContextVar("pinned", default=None)
_active_downloads: dict[TimmModel, Future[PretrainedWeights]] = {}


@contextmanager
def override_weights(weights: PretrainedWeights | None) -> Iterator[None]:
    """Make `TimmModel.get_weights` return `weights`, such as those of a model file, within the context."""
    token = _WEIGHTS_OVERRIDE.set(weights)
    try:
        yield
    finally:
        _WEIGHTS_OVERRIDE.reset(token)


class TimmModel(NamedTuple):
    name: str
    size: int | None
    file_hash: str | None = None
    """The content hash of the stored file that replaces timm's weights."""

    @classmethod
    def from_network(cls, network: ComponentConfig) -> TimmModel | None:
        """Return the pretrained model of `network`, or None if it starts from random weights."""
        from cilcore.learn.method.clip_weights import ClipModel  # It imports this module.

        options = network.options
        if network.kind == "clip":
            return ClipModel(options["name"], None)
        is_pretrained = network.kind == "timm" and options["pretrained"]
        return (
            TimmModel(options["name"].removeprefix("timm/"), options["size"], get_weights_hash(options.get("weights")))
            if is_pretrained
            else None
        )

    def create_model(self, pretrained: bool = False, **options: Any) -> nn.Module:
        import timm  # Imported lazily, because it takes seconds.

        if (config := self.get_config()) and config.fixed_input_size and self.size:
            options["img_size"] = self.size
        return timm.create_model(self.name, pretrained=pretrained, num_classes=0, **options)

    def get_config(self) -> Any:
        import timm

        if self.name.partition(".")[0] not in timm.list_models():  # A name from a model file is unvalidated.
            raise CilError(f"this version of timm has no model {self.name!r}")
        return timm.models.get_pretrained_cfg(self.name)

    def download_state(self) -> tuple[dict[str, Tensor], list[Tensor]]:
        """Return the pretrained `state_dict`, and the tensors that its hash covers."""
        if self.file_hash:
            tensors = read_stored_tensors(self.file_hash)
            with fork_global_rng(0):
                backbone = self.create_model()
            load_backbone_tensors(backbone, self.name, tensors)
            return backbone.state_dict(), [torch.tensor(list(self.file_hash.encode()), dtype=torch.uint8)]
        source = _fetch_weights(self)
        with fork_global_rng(0):
            backbone = self.create_model(pretrained=True, pretrained_cfg_overlay=source)
        # Position embeddings are resampled to the size, and another processor would round them differently.
        return backbone.state_dict(), [p for name, p in sorted(backbone.named_parameters()) if "pos" not in name]

    def get_weights(self) -> PretrainedWeights:
        pinned = _PINNED_WEIGHTS.get()
        return _WEIGHTS_OVERRIDE.get() or (pinned[1] if pinned and pinned[0] == self else _download_weights(self))

    @contextmanager
    def download_and_pin(self, on_wait: Callable[[], None]) -> Iterator[None]:
        """Download the weights, so that `get_weights` does not block within the context and may be called under locks.

        Concurrent jobs share one background download.

        Args:
            on_wait: Called repeatedly until the download ends. It may raise to stop waiting.

        Raises:
            DownloadError: If the weights are not cached and cannot be downloaded.
        """
        new_future: Future[PretrainedWeights] = Future()
        if (future := _active_downloads.setdefault(self, new_future)) is new_future:
            threading.Thread(target=_run_download, args=(self,), name="weights", daemon=True).start()
        while wait([future], POLL_SECONDS).not_done:
            on_wait()
        token = _PINNED_WEIGHTS.set((self, future.result()))
        try:
            yield
        finally:
            _PINNED_WEIGHTS.reset(token)

    def register_hash_hooks(self, body: nn.Module) -> None:
        """Add the weights' hash to the `state_dict` of `body`, and validate it in `load_state_dict`."""
        body.register_state_dict_post_hook(functools.partial(_add_hash, self.get_weights().sha256))
        body.register_load_state_dict_pre_hook(functools.partial(_validate_state_hash, self))

    def validate_hash(self, recorded_hash: bytes, subject: str, hint: str) -> None:
        if recorded_hash != (local_hash := self.get_weights().sha256):
            raise CilError(
                f"{subject} was made with other weights of {self.name} (hash {recorded_hash.hex()[:12]}) than this "
                f"machine has ({local_hash.hex()[:12]}); restore those in its Hugging Face cache, or {hint}"
            )


def _run_download(model: TimmModel) -> None:
    try:
        weights = _download_weights(model)
    except Exception as error:
        _active_downloads.pop(model).set_exception(error)
    else:
        _active_downloads.pop(model).set_result(weights)


def _fetch_weights(model: TimmModel) -> dict[str, Any]:
    """Perform all network access, and return the fields of timm's `PretrainedCfg` that refer to the result."""
    import timm

    config = model.get_config()
    variable = "HF_HOME" if config.hf_hub_id else "TORCH_HOME"
    with report_download_failure(model.name, variable, f"timm.create_model({model.name!r}, pretrained=True)"):
        if config.hf_hub_id:
            location = filter(None, (config.hf_hub_id, config.hf_hub_filename))
            return {"state_dict": timm.models.load_state_dict_from_hf(*location)}
        return {"file": timm.models._hub.download_cached_file(config.url), "custom_load": config.custom_load}


@contextmanager
def report_download_failure(name: str, cache_variable: str, command: str) -> Iterator[None]:
    """Convert any error to a `DownloadError` that names the `command` that fills the cache."""
    try:
        yield
    except Exception as error:  # The hub's HTTP client raises its own exception types.
        reason = f"{type(error).__name__}: {' '.join(str(error).split())[:200]}"
        raise DownloadError(
            f"cannot download the pretrained weights of {name}; offline, set {cache_variable} to a cache of them, "
            f"which `{command}` fills on a connected machine ({reason})"
        ) from error


@functools.lru_cache(DOWNLOAD_CACHE_SIZE)
def _download_weights(model: TimmModel) -> PretrainedWeights:
    state, hashed_tensors = model.download_state()
    sha256 = hashlib.sha256()
    for tensor in hashed_tensors:
        sha256.update(tensor.detach().contiguous().numpy().data)
    return PretrainedWeights(state, sha256.digest())


def _add_hash(sha256: bytes, body: nn.Module, state: dict[str, Tensor], prefix: str, *_: Any) -> None:
    state[prefix + WEIGHTS_HASH_KEY] = torch.tensor(list(sha256), dtype=torch.uint8)


def _validate_state_hash(model: TimmModel, body: nn.Module, state: dict[str, Tensor], prefix: str, *_: Any) -> None:
    """Validate the hash, unless `state` contains every weight or, as in releases up to 0.2.0, has no hash."""
    is_stored = {prefix + name in state for name, _parameter in body.named_parameters()}
    if (recorded_hash := state.pop(prefix + WEIGHTS_HASH_KEY, None)) is not None and is_stored != {True}:
        model.validate_hash(bytes(recorded_hash.tolist()), "the checkpoint or model file", "train again with --fresh")
