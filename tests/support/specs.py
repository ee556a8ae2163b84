"""A minimal spec, and a way to compare the results of runs."""


def make_tiny_spec(**changes):
    """Return a spec whose runs take a few hundredths of a second."""
    return {
        "dataset": "digits",
        "scenario": {"base_classes": 4, "increment": 3},
        "training": {"batch_size": 64, "base": {"epochs": 2}, "incremental": {"epochs": 1}},
        "memory": {"per_class": 5},
        "selector": "random",
        "compute": {"device": "cpu"},
    } | changes


def extract_results(runs):
    """Return the parts of `runs` that must be identical wherever they were trained, which excludes timing."""
    results = {
        (run["arm"], str(run["class_order"]), run["seed"]): (
            run["status"],
            run["metrics"],
            [{field: task[field] for field in task if field != "train_seconds"} for task in run["tasks"]],
        )
        for run in runs
    }
    assert len(results) == len(runs), "a run is recorded twice"
    return results
