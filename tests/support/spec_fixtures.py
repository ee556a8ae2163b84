import pytest

from cilcore.data.dataset_store import DatasetStore
from cilcore.settings import Settings
from cilcore.spec.catalog import Catalog
from cilcore.spec.dataset_info import DatasetInfo
from cilcore.spec.planning.planner import make_plan
from cilcore.spec.resolution.resolve import Environment, resolve_spec


def make_dataset_info(labels, size=100, shape=(32, 32, 3), **fields):
    counts = [size] * len(labels)
    return DatasetInfo(hash="a" * 32, shape=shape, labels=labels, train_counts=counts, test_counts=counts, **fields)


CUSTOM_DATASETS = {
    "gaps": make_dataset_info([10, 20, 35, 36]),
    "pets": make_dataset_info(["cat", "dog", "eel", "fox"]),
    "named": make_dataset_info([0, 1, 2, 3], class_names=["w", "x", "y", "z"]),
    "eleven": make_dataset_info(list(range(11))),
    "single": make_dataset_info([0, 1], size=1),
}


@pytest.fixture
def environment():
    find_builtin = DatasetStore(Settings.from_environment()).find_dataset
    return Environment(
        Catalog.with_plugins(),
        lambda name, dataset_hash: CUSTOM_DATASETS.get(name) or find_builtin(name, dataset_hash),
        {"cpu": True},
    )


@pytest.fixture
def resolve_study(environment):
    return lambda **spec: resolve_spec(spec if "preset" in spec else {"dataset": "digits"} | spec, environment)


@pytest.fixture
def plan_study(resolve_study, environment):
    def build_plan(**spec):
        resolution = resolve_study(**spec)
        return make_plan(resolution.study, resolution.datasets, environment.catalog)

    return build_plan
