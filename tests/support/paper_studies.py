"""Studies with a resolved spec and synthetic results, and the compilation of their exports."""

import io
import re
import subprocess
import zipfile
from itertools import product

import numpy as np

from cilcore.export.files import export_results
from cilcore.results.bundle import Provenance
from cilcore.results.metrics import compute_run_metrics
from cilcore.spec.catalog import Catalog
from cilcore.spec.dataset_info import DatasetInfo
from cilcore.spec.resolution.resolve import Environment, resolve_spec
from cilcore.stats.queries import StatisticsQuery
from cilcore.stats.results_reader import LocalResultsReader
from tests.support.servers import require_executable


def find_dataset(name, dataset_hash=None):
    """Describe 100 classes under any `name`, so that nothing is downloaded."""
    counts = [100] * 100
    dataset_hash = name.encode().hex().ljust(32, "0")[:32]
    fields = {"train_counts": counts, "test_counts": counts}
    if name == "domainnet":
        domain_counts = [[50] * 100] * 2
        fields |= {"domains": ["a", "b"], "train_domain_counts": domain_counts, "test_domain_counts": domain_counts}
    return DatasetInfo(hash=dataset_hash, shape=(32, 32, 3), labels=list(range(100)), **fields)


def build_study_reader(accuracies=None, plugins=(), **spec):
    """Return a reader for `spec`, whose runs have two tasks.

    `accuracies` maps an arm's name to the accuracy of each of its runs in a condition, where None is a failed run.
    Other arms get random accuracies that increase with their index.
    """
    catalog = Catalog.with_plugins(plugins)
    resolved = resolve_spec({"dataset": "cifar100"} | spec, Environment(catalog, find_dataset, {"cpu": False}))
    study = resolved.study.model_dump(mode="json")
    repeats = list(product(study["class_orders"], study["seeds"]))
    names = list(dict.fromkeys(arm["name"] for arm in study["arms"]))
    rng = np.random.default_rng(0)
    runs = []
    for arm in study["arms"]:
        level = (1 + names.index(arm["name"])) / len(names)
        values = (accuracies or {}).get(arm["name"]) or rng.normal(0.3 + 0.5 * level, 0.01, len(repeats)).tolist()
        for (class_order, seed), value in zip(repeats, values, strict=True):
            matrix = [[value + 0.1], [value - 0.1, value - 0.1]] if value else []
            curve = [row[0] for row in matrix]
            runs.append(
                {"arm": arm["name"], "condition": arm["condition"], "class_order": class_order, "seed": seed}
                | {"status": "succeeded" if value else "failed", "tasks": [{"accuracy": item} for item in curve]}
                | {"metrics": compute_run_metrics(curve, matrix) if value else {}}
                | {"total_bytes": 8e6 * level, "trainable_parameters": 464_154, "inference_flops": 4e8 * level**2}
            )
    return LocalResultsReader(
        study, enumerate(runs), Provenance.from_resolved(resolved, catalog).model_dump(mode="json")
    )


def export_bytes(reader, file_format, *metrics, figure="curves", columns=1, **query):
    query = StatisticsQuery().with_fields(**query)
    return b"".join(export_results(reader, file_format, query, metrics, figure, columns))


def export_text(reader, file_format, *metrics, **options):
    return export_bytes(reader, file_format, *metrics, **options).decode()


def extract_archive(content, directory):
    with zipfile.ZipFile(io.BytesIO(content)) as archive:
        archive.extractall(directory)
        return archive.namelist()


def compile_document(directory):
    """Compile main.tex with pdflatex and bibtex, and assert that its boxes and references are valid. Return its log."""
    pdflatex = [require_executable("pdflatex"), "-halt-on-error", "-interaction=nonstopmode", "main"]
    for command in (pdflatex, [require_executable("bibtex"), "main"], pdflatex, pdflatex):
        process = subprocess.run(command, cwd=directory, capture_output=True, text=True, errors="replace")
        assert process.returncode == 0 and "Warning--" not in process.stdout, process.stdout
    log = (directory / "main.log").read_text(errors="replace")
    errors = re.findall("Overfull.*|Float too large.*|.*undefined.*|.*multiply.defined.*|Missing character.*", log)
    assert not errors, errors
    return log
