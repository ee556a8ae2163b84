import json

import pytest

from cilcore.client.transfer import preview_dataset
from cilcore.data.options import ReadOptions
from tests.support.dataset_sources import assert_invalid_input, make_image_files, write_directory

PLUGIN = """
import json
from cilcore.data.converter_plugins import Manifest, Row

def convert(source):
    if not (files := source.list_files(".birds")):
        return None
    records = json.loads(source.tree.read(files[0]))
    return Manifest([Row(source.add_image(name, bytes.fromhex(x)), name[0]) for name, x in records.items()], files)
"""
IMAGES = make_image_files("a", "b")


@pytest.fixture
def plugin_file(tmp_path):
    (tmp_path / "plugin.py").write_text(PLUGIN)
    return tmp_path / "plugin.py"


def preview(source, plugin_file, manifest_path=None):
    return preview_dataset(source, ReadOptions(), lambda *_: None, manifest_path, plugin_file)


def test_plugin_converts_its_format_to_a_manifest(decode_dataset, plugin_file, source, tmp_path):
    (file := tmp_path / "all.birds").write_text(json.dumps({name: image.hex() for name, image in IMAGES.items()}))
    assert preview(file, plugin_file, manifest_path := tmp_path / "all.manifest.csv")["labels"] == ["a", "b"]
    assert decode_dataset(manifest_path).info.hash == decode_dataset(write_directory(source, IMAGES)).info.hash


def test_built_in_converters_apply_if_the_plugin_returns_none(plugin_file, source):
    assert preview(write_directory(source, IMAGES), plugin_file)["labels_from"] == "the folders"


def test_file_without_a_convert_function_is_rejected(plugin_file, source):
    plugin_file.write_text("")
    with assert_invalid_input("converter"):
        preview(source, plugin_file)
