import re

import pytest
from pydantic import ValidationError

from cilcore.export.paper.names import load_builtin_names, load_builtin_references
from cilcore.spec.builtin_datasets import BUILTIN_DATASETS
from cilcore.spec.catalog import Catalog, CatalogEntry
from tests.support.paper_studies import build_study_reader, export_text

CITATION = "@article{example2027,\n  title = {Mine},\n  author = {Anonymous},\n  year = {2027},\n}"


def export_paragraph(accuracies=None, **spec):
    reader = build_study_reader(accuracies, **{"arms": [{"method": "icarl"}, {"method": "lwf"}]} | spec)
    return " ".join(re.sub(r"~\\citep\{.*?\}", "", export_text(reader, "methods")).split()[1:-1])


def build_plugin(**fields):
    return CatalogEntry(role="corrector", kind="mine", version="1", summary="", options={"properties": {}}, **fields)


def test_a_complete_study_has_its_protocol_and_no_caveat():
    paragraph = export_paragraph(class_orders=3, seeds=2, grid={"scenario.base_classes": [10, 50]})
    assert paragraph.startswith(
        "We evaluate iCaRL and LwF on CIFAR-100. In CIFAR-100 B0 Inc10, each task adds 10 classes. "
        "In CIFAR-100 B50 Inc10, the first task has 50 classes and each later task adds 10. The backbone is ResNet-32. "
    )
    assert "holds 20 exemplars per class. For LwF, no exemplars are stored. No hyperparameter search" in paragraph
    assert paragraph.endswith(
        "over 3 class orders, each averaged over 2 seeds. Differences are assessed with two-sided $t$-tests, paired by "
        r"class order, at $\alpha=0.05$ with Bonferroni correction over all pairs of methods, separately for each "
        "setting and metric."
    )


@pytest.mark.parametrize(
    ("spec", "expected"),
    [
        ({"scenario": {"base_classes": 60, "increment": 5, "shots": 5}}, "at most 5 training images per class."),
        ({"scenario": {"imbalance": {"ratio": 0.1, "order": "ordered"}}}, "decay exponentially to 0.1 times"),
        ({"scenario": {"increment": [50, 20, 30], "base": "pretrain"}}, "pretrains on 50 classes and is never"),
        ({"scenario": "domain", "dataset": "domainnet"}, "Each task contains all classes in one new domain."),
        ({"noise": {"kind": "salt_pepper", "on_test": True}}, r"(5\%) is applied to the training and test images."),
        ({"preset": "standard-cifar100", "dataset": "cub200"}, "has 100 classes, but the benchmark of preset"),
        (
            {"preset": "pretrained-cifar100", "arms": [{"method": "simplecil"}, {"method": "l2p"}]},
            "For SimpleCIL, the backbone is used as a fixed feature extractor.",
        ),
        ({"memory": {"bytes": 24_600_000}}, "limited to 24.6 MB."),
        ({"arms": [{"method": "wa", "search": "default"}, {}], "tuning": {"trials": 7}}, "WA are tuned with up to 7"),
        ({"class_orders": {"until": "settled", "max": 8, "margin": 0.02}}, "within 2 percentage points, up to a max"),
        ({"class_orders": [1993]}, "with seed 1993. The repetitions do not suffice for a significance test."),
        ({"evaluate_on": "validation"}, "on the validation images, not on the test images."),
        ({"grid": {"loss.weight": [1, 2]}}, "compared on the test images, so the best result is optimistic."),
        ({"class_orders": 3, "accuracies": {"lwf": [0.5, None, 0.52]}}, "We exclude 1 failed run. The means are not"),
        ({"arms": [{"method": "icarl", "corrector": "il2m"}]}, "We evaluate iCaRL + IL2M on CIFAR-100."),
        ({"arms": [{"name": "Ours", "method": "icarl", "corrector": "il2m"}]}, "Ours (based on iCaRL) on CIFAR-100."),
    ],
)
def test_paragraph_states_what_applies(spec, expected):
    assert expected in export_paragraph(**spec)


def test_bibliography_has_exactly_the_cited_entries_including_a_plugin():
    plugin = build_plugin(display_name="MINE", citation=CITATION)
    reader = build_study_reader(plugins=[plugin], arms=[{"method": "lwf"}, {"corrector": "mine"}])
    assert r"MINE~\citep{example2027} &" in export_text(reader, "latex")
    bibliography = export_text(reader, "bibtex")
    keys = ["example2027", "he2016deep", "krizhevsky2009learning", "li2016learning"]
    assert re.findall(r"^@\w+\{(.*),", bibliography, re.MULTILINE) == keys
    assert CITATION in bibliography


@pytest.mark.parametrize(
    "citation", ["Anonymous, 2027", "@article{example, title = {Mine}", "@article{a b, title = {Mine}}"]
)
def test_invalid_citation_is_rejected(citation):
    with pytest.raises(ValidationError, match="BibTeX entry"):
        build_plugin(citation=citation)


def test_every_builtin_method_and_dataset_has_a_name_and_every_reference_is_used():
    names = load_builtin_names()
    required = [("method", kind) for kind in Catalog.with_plugins().list_kinds("method")]
    required += [("dataset", name.replace("_", "")) for name in BUILTIN_DATASETS]
    assert [kind for role, kind in required if not names[role, kind].citation_keys] == [
        "finetune",
        "joint",
        "recommended",
    ]
    assert {key for name in names.values() for key in name.citation_keys} == load_builtin_references().keys()


def test_paragraph_states_the_options_of_a_plugin_scenario():
    options = {"properties": {"rate": {"type": "number", "default": 0.2}}}
    plugin = CatalogEntry(role="scenario", kind="recurring", version="1", summary="", options=options)
    assert "(scenario recurring, rate=0.2)" in export_paragraph(scenario="recurring", plugins=[plugin])
