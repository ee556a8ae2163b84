import os

import pytest
from pydantic import ValidationError

from cilcore.artifacts import ArtifactStore
from cilcore.data.dataset_store import DatasetStore
from cilcore.data.options import ReadOptions
from cilcore.data.pack import pack_source
from cilcore.settings import Settings
from cilcore.spec.builtin_datasets import BUILTIN_DATASETS
from cilcore.spec.dataset_info import DatasetInfo
from tests.support.dataset_sources import make_image_files, write_directory
from tests.support.engine import write_synthetic_dataset


@pytest.fixture
def datasets():
    return DatasetStore(Settings.from_environment())


def decode_cached(datasets, source, size=None):
    """Return the dataset's info, and whether the call was a cache miss."""
    steps = []
    return datasets.decode_source_cached(source, ReadOptions(size=size), lambda *step: steps.append(step)), bool(steps)


def test_a_source_is_decoded_once_for_each_size(datasets, tmp_path):
    file = write_synthetic_dataset(tmp_path / "own.npz", range(3))
    info, was_decoded = decode_cached(datasets, file)
    assert was_decoded
    assert decode_cached(datasets, file.rename(tmp_path / "moved.npz")) == (info, False)
    assert decode_cached(datasets, tmp_path / "moved.npz", 16)[0].shape == (16, 16, 3)


@pytest.mark.parametrize("by_table", [False, True])
def test_content_change_with_equal_names_and_mtimes_invalidates_the_cache(datasets, tmp_path, by_table):
    directory = source = write_directory(tmp_path / "photos", make_image_files("a", "b"))
    files = sorted(directory.glob("*/*"))
    if by_table:
        (source := tmp_path / "labels.csv").write_text("".join(f"{file},{file.parent.name}\n" for file in files))
    info, _ = decode_cached(datasets, source)
    assert decode_cached(datasets, source) == (info, False)
    original_stat = files[0].stat()
    files[0].write_bytes(files[-1].read_bytes())
    os.utime(files[0], ns=(original_stat.st_atime_ns, original_stat.st_mtime_ns))
    assert decode_cached(datasets, source)[0].hash != info.hash


def test_image_without_a_suffix_in_a_table_is_packed_and_hashed(datasets, tmp_path):
    files = make_image_files("a", "b")
    files["b/scan"] = files.pop("b/2.png")
    table = "".join(f"{name},{name[0]}\n" for name in files).encode()
    directory = write_directory(tmp_path / "photos", files | {"labels.csv": table})
    info, _ = decode_cached(datasets, directory)
    assert datasets.decode_source(pack_source(directory, tmp_path)) == info
    (directory / "b/scan").write_bytes(files["a/0.png"])
    assert decode_cached(datasets, directory)[0].hash != info.hash


def test_sources_with_equal_hashes_keep_separate_notes(datasets, tmp_path):
    other = datasets.decode_source(
        write_directory(tmp_path / "other", make_image_files("a", "b") | {"stray.heic": b""})
    )
    info, _ = decode_cached(datasets, directory := write_directory(tmp_path / "photos", make_image_files("a", "b")))
    assert (info.hash == other.hash, info.notes == other.notes) == (True, False)
    assert decode_cached(datasets, directory) == (info, False)


def test_names_that_differ_in_case_never_share_a_file(datasets, tmp_path):
    names = ["birds", "Birds", "BIRDS"]
    infos = [datasets.decode_source(write_synthetic_dataset(tmp_path / "own.npz", range(count))) for count in (2, 3, 4)]
    for name, info in zip(names, infos, strict=True):
        datasets.assign_name(name, info)
    assert [datasets.find_dataset(name) for name in names] == infos
    assert len({file.name.lower() for file in (datasets.directory / "names").iterdir()}) == 3


def test_legacy_name_file_is_resolved_and_overridden(datasets, tmp_path):
    old, new = (datasets.decode_source(write_synthetic_dataset(tmp_path / "own.npz", range(count))) for count in (2, 3))
    ArtifactStore(Settings.from_environment().artifacts_url).write("datasets/names/Birds", old.hash.encode())
    assert datasets.find_dataset("Birds") == old
    datasets.assign_name("Birds", new)
    assert (datasets.find_dataset("Birds"), datasets.list_names().count("Birds")) == (new, 1)


@pytest.mark.parametrize("is_remote", [False, True])
def test_truncated_array_is_detected_and_repaired(monkeypatch, tmp_path, is_remote):
    if is_remote:
        monkeypatch.setenv("CIL_ARTIFACTS_URL", f"memory://{tmp_path.name}")
    datasets = DatasetStore(Settings.from_environment())
    source = write_synthetic_dataset(tmp_path / "own.npz", range(3))
    info, _ = decode_cached(datasets, source)
    original_content = (file := datasets.directory / info.hash / "train_images.npy").read_bytes()
    file.write_bytes(original_content[:-1])
    assert datasets.get_local_directory(info.hash) if is_remote else decode_cached(datasets, source) == (info, True)
    assert file.read_bytes() == original_content
    datasets.remove_dataset(info.hash)
    assert datasets.get_local_directory(info.hash) is None


@pytest.mark.parametrize(
    "change",
    [
        {"shape": []},
        {"shape": [0, 8, 1]},
        {"shape": [8, 8, 2]},
        {"hash": "../x"},
        {"labels": [0] * 10},
        {"labels": []},
        {"train_counts": [-1] * 10},
        {"test_counts": [1]},
        {"class_names": ["a"]},
    ],
)
def test_inconsistent_dataset_info_is_rejected(change):
    with pytest.raises(ValidationError):
        DatasetInfo.model_validate(BUILTIN_DATASETS["digits"].model_dump() | change)
