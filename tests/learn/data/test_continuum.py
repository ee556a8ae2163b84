import numpy as np
import pytest

from cilcore.errors import CilError
from cilcore.learn.data.downloads import convert_continuum_to_npz
from tests.support.dataset_sources import (
    assert_invalid_input,
    decode_and_verify,
    make_image_files,
    make_random_pixels,
    write_directory,
)

continuum = pytest.importorskip("continuum")


def test_in_memory_dataset_keeps_its_splits(monkeypatch, tmp_path):
    class Toy(continuum.datasets.InMemoryDataset):
        def __init__(self, data_path, train):
            labels = np.array([3, 7, 7] if train else [7, 3])
            super().__init__(make_random_pixels(len(labels), 8, 8, 3, seed=train), labels)

    monkeypatch.setattr(continuum.datasets, "Toy", Toy, raising=False)
    convert_continuum_to_npz("Toy", tmp_path, tmp_path / "out")
    decoded = decode_and_verify(tmp_path, tmp_path / "out")
    assert (decoded.info.labels, decoded.info.train_counts, decoded.info.test_counts) == ([3, 7], [1, 2], [1, 1])
    assert np.array_equal(decoded.load_images("test", 7)[0], make_random_pixels(2, 8, 8, 3)[0])


def test_path_dataset_with_one_split_is_not_tested_on_its_training_images(tmp_path):
    files = make_image_files("0", count=5) | make_image_files("1", count=5, shape=(20, 30, 3))
    source = write_directory(tmp_path / "source", files)
    convert_continuum_to_npz("ImageFolderDataset", source, tmp_path / "out", size=16)
    actual = decode_and_verify(tmp_path, tmp_path / "out")
    assert actual.info.hash == decode_and_verify(tmp_path, source, size=16).info.hash


def test_unknown_class_name_is_rejected_with_the_choices(tmp_path):
    with assert_invalid_input("continuum", "Cifar", "CIFAR100"):
        convert_continuum_to_npz("Cifar", tmp_path, tmp_path / "out")


def test_load_failure_names_the_dataset_class(tmp_path):
    with pytest.raises(CilError, match="ImageFolderDataset"):
        convert_continuum_to_npz("ImageFolderDataset", tmp_path, tmp_path / "out")
