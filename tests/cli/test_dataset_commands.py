"""`cil dataset`: replacing a dataset, and listing its former content."""

import json
from pathlib import Path

from tests.data.test_converter_plugins import IMAGES, PLUGIN
from tests.support.running_service import write_dataset


def test_replaced_content_is_listed_until_its_name_is_deleted(cil):
    original_hash = cil.run_json("dataset", "add", "versions", write_dataset("first.npz", seed=41))["hash"]
    second_file = write_dataset("second.npz", seed=42)
    assert cil.run("dataset", "add", "versions", second_file, "--no-replace").code == 1
    cil("dataset", "add", "versions", second_file)
    former_names = {item["hash"]: item["former_names"] for item in cil.run_json("dataset", "list")["unnamed"]}
    assert former_names[original_hash] == ["versions"]
    assert original_hash in cil("dataset", "list")
    cil("dataset", "delete", "versions")
    assert original_hash not in cil("dataset", "list")


def test_converter_plugin_and_its_saved_manifest_upload_the_same_dataset(cil):
    Path("plugin.py").write_text(PLUGIN)
    Path("all.birds").write_text(json.dumps({name: image.hex() for name, image in IMAGES.items()}))
    command = ("dataset", "add", "converted", "all.birds", "--converter", "plugin.py")
    cil(*command, "--preview", "--save-manifest", "all.manifest.csv")
    assert cil.run_json(*command)["hash"] == cil.run_json("dataset", "add", "converted", "all.manifest.csv")["hash"]
    cil("dataset", "delete", "converted")
    assert cil.run("dataset", "add", "Vögel", "all.manifest.csv", "--preview").code == 1
