from cilcore.spec.builtin_datasets import BUILTIN_DATASETS
from cilcore.spec.scenario import get_class_names


def test_every_builtin_dataset_has_one_distinct_name_per_class():
    for info in BUILTIN_DATASETS.values():
        assert len(set(get_class_names(info))) == len(info.labels)
    assert get_class_names(BUILTIN_DATASETS["digits"])[3] == "three"
