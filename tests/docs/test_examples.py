"""The commands, Python code and specs of the docs run as written, with less data and training."""

import itertools
import shlex
import shutil
import subprocess
import threading
from os.path import expandvars
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from cilcore.learn.plugins import registry
from cilcore.spec.files import parse_document
from cilcore.spec.resolution import layers, resolve
from tests.docs.pages import ADDED_DATA_SPECS, ROOT, SPECS, extract_code_blocks, extract_commands
from tests.support.engine import run_spec, write_synthetic_dataset
from tests.support.servers import wait_until

SMALL_SPEC_OVERRIDES = {
    "scenario": {"base_classes": 2, "increment": 2, "tasks": 2},
    "training": {"batch_size": 16, "base": {"epochs": 1}, "incremental": {"epochs": 1}},
    "class_orders": 1,
    "seeds": 1,
    "compute": {"device": "cpu"},
}
MAX_ARM_SETTINGS = {"training.base.epochs": 1, "training.incremental.epochs": 1, "replay.per_class": 6}
BIRDS_SPEC = "dataset: birds\nnetwork: convnet\n"


@pytest.fixture(autouse=True)
def spec_overrides(monkeypatch):
    """Override these fields in every spec, through whichever interface it is submitted."""
    overrides = dict(SMALL_SPEC_OVERRIDES)
    parse_original = resolve.normalize_spec

    def parse_with_overrides(document, catalog):
        preset, document = parse_original(document, catalog)
        conditions = [
            layers.merge_layers(condition, {"scenario": overrides["scenario"]})
            for condition in document.get("conditions", [])
        ]
        return preset, layers.merge_layers(document, overrides, {"conditions": conditions})

    monkeypatch.setattr(resolve, "normalize_spec", parse_with_overrides)
    registry.load_builtins()
    monkeypatch.setattr(registry, "REGISTERED", dict(registry.REGISTERED))
    return overrides


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    directory = tmp_path_factory.mktemp("photos")
    arrays = np.load(write_synthetic_dataset(directory.parent / "photos.npz", range(10), size=3))
    for index, (image, label) in enumerate(zip(arrays["x_train"], arrays["y_train"], strict=True)):
        (directory / str(label)).mkdir(exist_ok=True)
        Image.fromarray(image).save(directory / str(label) / f"{index}.png")
    return directory


@pytest.fixture
def shell(cil, running_service, tmp_path, photos, monkeypatch):
    """Yield a function that runs a command line with its placeholders replaced, while a worker thread trains."""
    monkeypatch.setenv("HOME", str(tmp_path))
    for name in "photos", "parts", "CUB_200_2011":
        shutil.copytree(photos, name)
    stopped = threading.Event()

    def run_worker():
        while not stopped.wait(0.05):
            running_service.drain_queue()

    def run_line(line, **placeholders):
        if line.startswith("curl"):
            return subprocess.check_output(f"{line} --silent --fail", shell=True, text=True)
        words = ["@".join(placeholders.get(p, p) for p in w.split("@")) for w in shlex.split(expandvars(line), True)]
        if ">" in words:
            return Path(words[-1]).write_text(cil(*words[1:-2]))
        return cil(*(Path(word).expanduser() for word in words[1:]))

    (worker := threading.Thread(target=run_worker)).start()
    yield run_line
    stopped.set()
    worker.join()


def run_to_completion(service, **spec):
    experiment_id = service.submit({"dataset": "digits"} | spec)
    wait_until(lambda: service.experiment(experiment_id)["status"] == "succeeded")
    return experiment_id


@pytest.fixture
def small_arms(monkeypatch):
    """Reduce the costly settings of every arm, including those that the arm or its method sets over the top level."""
    insert_original = layers.insert_method_layer

    def insert_with_overrides(groups, catalog):
        arm_layers = insert_original(groups, catalog)
        settings = layers.flatten_settings(layers.merge_layers(*arm_layers))
        overrides = {"generator.iterations": 1, "generator.width": 8, "generator.batch_size": 4}
        for field, maximum in MAX_ARM_SETTINGS.items():
            if (settings.get(field) or 0) > maximum:
                overrides[field] = maximum
        if settings.get("corrector") == "ranpac":
            overrides["corrector.width"] = 64
        return [*arm_layers, *layers.to_nested_layers(overrides)]

    monkeypatch.setattr(layers, "insert_method_layer", insert_with_overrides)


@pytest.mark.parametrize("name", [name for name in SPECS if name not in ADDED_DATA_SPECS])
@pytest.mark.slow
def test_every_spec_trains(name, spec_overrides, small_arms, tmp_path, photos):
    spec = parse_document(SPECS[name], name)
    plugins = (ROOT / name).parent.glob("*.py") if "/" in name else []
    if "kind: clip" in SPECS[name]:
        spec_overrides["network"] = {"name": "test_clip"}
    elif "name: vit_" in SPECS[name]:
        spec_overrides["network"] = {"name": "test_vit.r160_in1k", "pretrained": False, "size": 16}
    elif "timm" in SPECS[name]:
        spec_overrides["network"] = {"pretrained": False, "size": 16}
    elif spec.get("preset") == "thesis-cifar100" and "arms" in spec:  # The preset's other specs train its ResNet.
        spec_overrides["network"] = "convnet"
    if "search" in SPECS[name] and "tuning" in spec:
        spec_overrides["tuning"] = {"trials": 3}
    dataset = layers.merge_layers(layers.get_preset(spec.get("preset")), spec)["dataset"]
    labels = range(100 if "100" in dataset else 10)
    class_names = [f"class {label}" for label in labels]
    data = {dataset: write_synthetic_dataset(tmp_path / "own.npz", labels, size=3, class_names=class_names)}
    assert {result["status"] for result in run_spec(spec, data=data, plugins=plugins)} == {"succeeded"}


@pytest.mark.filterwarnings("ignore:The source has no test split")
@pytest.mark.slow
def test_client_page_runs(shell, spec_overrides):
    spec_overrides["class_orders"] = 3
    Path("spec.yaml").write_text(BIRDS_SPEC.replace("birds", "data") + "selector: random")
    remote = {}
    local = {}
    for code, namespace in zip(extract_code_blocks("docs/client.md", "python"), (remote, local), strict=True):
        exec(code, namespace)
    assert remote["study"].paired()[["group1", "group2"]].to_numpy().tolist() == [["random", "herding"]]
    assert "over 3 class orders" in (table := Path("table.tex").read_text()) and "Herding~" in table
    assert local["study"].ranking().n.tolist() == [3]


@pytest.mark.slow
def test_exports_statistics_and_api_pages_run(shell, running_service, spec_overrides, monkeypatch):
    spec_overrides["class_orders"] = 2
    arms = [{"name": "baseline"}, *({"name": kind, "selector": kind} for kind in ("herding", "core_high"))]
    first = run_to_completion(running_service, arms=arms)
    second = run_to_completion(running_service, arms=arms[1:])
    for line in extract_commands("docs/exports.md"):
        shell(line, ID=first)
    assert all(Path(name).stat().st_size for name in ("runs.csv", "table.tex", "pairs.pdf", "study.bundle.zip"))

    noisy = run_to_completion(
        running_service,
        grid={"noise.variance": [0, 0.5], "selector": ["herding", "random"], "corrector": ["none", "bic_an"]},
    )
    rows = [f"3.2,{arm},{order},0.{order * len(arm)}\n" for arm in ("random", "herding") for order in (1, 2, 3)]
    for file, column in ("results.csv", "value"), ("tables.csv", "value"), ("errors.csv", "top1_error"):
        Path(file).write_text(f"table,arm,class_order,{column}\n{''.join(rows)}")
    monkeypatch.setenv("ID", noisy)
    for line in extract_commands("docs/statistics.md") + extract_commands("docs/api.md"):
        assert "herding" in shell(line, ID=noisy, A=first, B=second)


def write_domain_sources():
    """Write a directory with the layout of DomainNet, and an .npz file with arrays of domains."""
    domains = ["real", "sketch"]
    rng = np.random.default_rng(0)
    for domain, split in itertools.product(domains, ("train", "test")):
        paths = [f"{domain}/{name}/{split}.jpg" for name in ("heron", "swan")]
        for path in paths:
            Path("DomainNet", path).parent.mkdir(parents=True, exist_ok=True)
            Image.fromarray(rng.integers(0, 256, (8, 8, 3), np.uint8)).save(Path("DomainNet", path))
        lines = [f"{path} {label}\n" for label, path in enumerate(paths)]
        Path("DomainNet", f"{domain}_{split}.txt").write_text("".join(lines))
    write_synthetic_dataset("styles.npz", range(2), size=4, style_train=domains * 4, style_test=domains * 4)


@pytest.mark.slow
def test_datasets_and_reliability_pages_run(shell, running_service, spec_overrides, monkeypatch):
    Path("study.yaml").write_text(BIRDS_SPEC)
    shutil.make_archive("photos", "zip", "photos")
    write_domain_sources()
    for line in extract_commands("docs/datasets.md"):
        if "--continuum" not in line:  # It downloads.
            shell(line)
    datasets = {item["name"]: item for item in running_service.get("/datasets")["items"]}
    assert datasets["birds"]["shape"] == [64, 64, 3]
    assert datasets["domainnet"]["domains"] == datasets["styles"]["domains"] == ["real", "sketch"]

    Path("study.yaml").write_text("dataset: digits")
    spec_overrides["seeds"] = 8
    monkeypatch.setenv("SLURM_ARRAY_TASK_ID", "3")
    *_, imported = map(shell, extract_commands("docs/reliability.md"))
    assert "1 of 8 runs done" in imported


@pytest.mark.slow
def test_own_methods_page_runs(shell, running_service):
    *_, corrector = extract_code_blocks("docs/own-methods.md", "python")
    Path("mine.py").write_text(corrector)
    Path("study.yaml").write_text(BIRDS_SPEC + "selector: random\ncorrector: favour_old")
    shell("cil run study.yaml --plugin mine.py --data birds=photos --out results")
    shell("cil model --from results")
    assert "0.png" in shell("cil predict model.safetensors photos/0 --plugin mine.py")


@pytest.mark.slow
def test_tutorial_exports_a_table_with_the_new_method(shell, spec_overrides):
    Path("anchored.py").write_text(*extract_code_blocks("docs/tutorial.md", "python"))
    Path("study.yaml").write_text(*extract_code_blocks("docs/tutorial.md", "yaml"))
    check, up, plan, submit, *remaining_commands = extract_commands("docs/tutorial.md")
    spec_overrides["scenario"] = {"increment": 2}
    del spec_overrides["class_orders"]  # `cil check` sets its own.
    assert shell(check).count("ok ") == 6
    spec_overrides["class_orders"] = 3
    assert up == "cil up --plugin anchored.py"
    shell("cil run study.yaml --plugin anchored.py --out results")
    experiment_id = shell("cil import results").split()[0]
    for line in remaining_commands:
        shell(line, ID=experiment_id)
    assert (plan, submit) == ("cil plan study.yaml", "cil submit study.yaml --watch")
    shutil.unpack_archive("study.paper.zip", "paper")
    assert "Anchored & " in Path("paper/table.tex").read_text()
    assert Path("paper/curves.pdf").read_bytes().startswith(b"%PDF")


@pytest.mark.slow
def test_models_page_runs(shell, spec_overrides):
    spec_overrides["network"] = {"name": "test_vit.r160_in1k", "pretrained": False, "size": 32}
    Path("study.yaml").write_text(*extract_code_blocks("docs/models.md", "yaml"))
    Path("new").mkdir()
    for name in "789":
        shutil.move(f"photos/{name}", "new")
    for name in "unsorted", "old-tests":
        shutil.copytree("photos", name)
    Image.open("photos/0/0.png").save("one.jpg")
    _, saved, predicted, _, learned, card, *_ = map(shell, extract_commands("docs/models.md"))
    assert "training images" in saved and len(predicted.splitlines()) == 22
    assert Path("classes.csv").read_text().startswith("path,label,name,probability,label_2,")
    assert "7, 8, 9" in learned and "7, 8, 9" in card and "can continue learning" in card
    namespace = {}
    for code in extract_code_blocks("docs/models.md", "python"):
        exec(code, namespace)
    assert [namespace["name"]] == namespace["Model"]("plain.safetensors").predict_names("one.jpg")
    assert (namespace["report"].added, namespace["report"].old.images) == (["7", "8", "9"], 4)
    assert namespace["report"].excluded_test_images == 8  # old-tests is a copy of the study's source.
