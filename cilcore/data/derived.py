"""Cache of arrays derived from a dataset: noisy copies, and the features of frozen networks."""

import math
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from cilcore.artifacts import ArtifactStore
from cilcore.spec.catalog import ENGINE
from cilcore.spec.dataset_info import DatasetInfo, count_margin_bytes
from cilcore.spec.planning.keys import compute_digest
from cilcore.spec.planning.stages import StageConfig
from cilcore.spec.recipe import Noise

DERIVED_DIRECTORY = "datasets/derived"
FEATURES_PREFIX = "features"
MARGINS = "margins"  # Takes the place of a split in the name of the noisy copy of the training images' margins.


def get_features_path(content_hash: str, origin: str, part: str) -> str:
    """Return the path of cached features in the artifact store, which all workers share."""
    return f"{DERIVED_DIRECTORY}/{content_hash}/{FEATURES_PREFIX}-{origin}-{part}.npz"


class DerivedCache:
    """Lists and evicts derived arrays. Eviction is always safe, because readers recompute missing files.

    Args:
        datasets_directory: Local directory of the decoded datasets.
        artifacts: If it is a remote store, its cached features are included.
    """

    def __init__(self, datasets_directory: Path, artifacts: ArtifactStore | None = None) -> None:
        self._directory = datasets_directory / "derived"
        remote = [artifacts] if artifacts and artifacts.directory is None else []
        self._stores = [ArtifactStore(str(datasets_directory.parent)), *remote]

    def get_noisy_file(self, content_hash: str, split: str, noise: Noise) -> Path:
        noise_fields = noise.model_dump(exclude={"redraw", "on_test"})
        return self._directory / content_hash / f"{split}-{compute_digest(ENGINE, noise_fields)}.npy"

    def estimate_missing_bytes(self, configs: Iterable[StageConfig], get_info: Callable[[str], DatasetInfo]) -> int:
        """Return the total size of the noisy copies that `configs` require and that do not exist locally."""
        copies = {
            file: (config.dataset_hash, split) for config in configs for file, split in self._iter_noisy_copies(config)
        }
        missing = [copy for file, copy in copies.items() if not file.exists()]
        infos = {content_hash: get_info(content_hash) for content_hash in dict(missing)}
        return sum(_count_array_bytes(infos[dataset_hash], split) for dataset_hash, split in missing)

    def list_file_sizes(self, content_hash: str = "") -> dict[str, int]:
        """Return the size in bytes of each file by artifact path, for `content_hash` or, if empty, all datasets."""
        return {path: size for store in self._stores for path, size in _list_cached_sizes(store, content_hash).items()}

    def remove_unused(self, active_configs: Iterable[StageConfig]) -> dict[str, int]:
        """Delete the files that no stage in `active_configs` reads. Return their sizes in bytes by path."""
        configs = list(active_configs)
        noisy = {
            f"{DERIVED_DIRECTORY}/{config.dataset_hash}/{file.name}"
            for config in configs
            for file, _ in self._iter_noisy_copies(config)
        }
        features = tuple({f"{DERIVED_DIRECTORY}/{config.dataset_hash}/{FEATURES_PREFIX}" for config in configs})
        return self._remove_matching(lambda path: path not in noisy and not path.startswith(features))

    def remove_noisy_copies(self) -> None:
        self._remove_matching(lambda path: not Path(path).name.startswith(FEATURES_PREFIX))

    def _remove_matching(self, should_remove: Callable[[str], bool]) -> dict[str, int]:
        removed: dict[str, int] = {}
        for store in self._stores:
            store.remove_files(
                matches := {path: size for path, size in _list_cached_sizes(store).items() if should_remove(path)}
            )
            removed |= matches
        return removed

    def _iter_noisy_copies(self, config: StageConfig) -> Iterator[tuple[Path, str]]:
        if noise := config.recipe.noise:
            splits = set() if noise.redraw else {"train", MARGINS}
            if noise.on_test and config.kind == "trajectory":
                splits.add("test" if config.evaluate_on == "test" else "train")
            yield from ((self.get_noisy_file(config.dataset_hash, split, noise), split) for split in splits)


def _count_array_bytes(info: DatasetInfo, split: str) -> int:
    row_bytes = count_margin_bytes(info.shape, info.margin) if split == MARGINS else math.prod(info.shape)
    return sum(info.test_counts if split == "test" else info.train_counts) * row_bytes


def _list_cached_sizes(store: ArtifactStore, content_hash: str = "") -> dict[str, int]:
    """Return the sizes of the array files, excluding the temporary files and leases of active writers."""
    sizes = store.list_file_sizes(f"{DERIVED_DIRECTORY}/{content_hash}".rstrip("/"))
    return {path: size for path, size in sizes.items() if path.endswith((".npy", ".npz"))}
