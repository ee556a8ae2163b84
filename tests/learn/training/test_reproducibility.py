"""Results depend only on the stage key, not on other arms, concurrency or global state."""

import random

import numpy as np
import pytest
import torch

from cilcore.storage.files.run_directory import gather_bundle
from tests.support.engine import (
    NOISY_SPEC,
    SELECTOR_CORRECTOR_GRID,
    load_stage_losses,
    load_task_records,
    run_on_small_dataset,
    run_spec,
    write_synthetic_dataset,
)
from tests.support.specs import extract_results, make_tiny_spec

UNEVEN_CLASS_SIZES = [6, 8, 7, 5, 9, 30, 12, 25]
GENERATOR = {"kind": "wgan_gp", "width": 4, "iterations": 1, "batch_size": 4}


@pytest.mark.parametrize("seed", range(10))
def test_equal_stage_keys_give_equal_results(tmp_path, seed):
    """The second spec differs in what a stage key omits: later classes, the name and `keep`."""
    rng = random.Random(seed)
    data = {"own": write_synthetic_dataset(tmp_path / "own.npz", range(8), UNEVEN_CLASS_SIZES)}
    training = {"batch_size": 8, "mask_unseen": seed % 2 == 0, "base": {"epochs": 1}, "incremental": {"epochs": 1}}
    first = make_tiny_spec(dataset="own", training=training, scenario={"increment": 2, "tasks": 2}, generator=GENERATOR)
    first |= {"replay": ["reals", "mix", "halves", "exemplars", "dgr"][seed % 5], "class_orders": [[*range(8)]]}
    first |= {"evaluate_on": rng.choice(["test", "validation"]), "method": rng.choice([None, "ewc", "icarl"])}
    second = first | {"class_orders": [[0, 1, 2, 3, *rng.sample(range(4, 8), rng.choice([0, 0, 1, 4]))]]}

    def run_and_summarize(spec, name):
        assert run_spec(spec, data=data, out=tmp_path / name)[0]["error"] is None
        (stored_run,) = gather_bundle([tmp_path / name]).runs
        tasks = [(record.facts.pool_images, record.details.loss) for record in load_task_records(tmp_path / name)]
        return stored_run.trajectory, tasks, [(score.facts, score.details.confusion) for score in stored_run.scores]

    assert run_and_summarize(first, "first") == run_and_summarize(second | {"name": "other", "keep": "final"}, "second")


@pytest.mark.slow
def test_arm_results_are_independent_of_other_arms_and_slot_count(tmp_path):
    all_arms = run_on_small_dataset(NOISY_SPEC | {"grid": SELECTOR_CORRECTOR_GRID}, lanes=3, out=tmp_path / "3")
    assert extract_results(
        run_on_small_dataset(NOISY_SPEC | {"grid": SELECTOR_CORRECTOR_GRID}, out=tmp_path / "1")
    ) == extract_results(all_arms)
    assert load_stage_losses(tmp_path / "1") == load_stage_losses(tmp_path / "3")
    for selector, corrector in [("random", "bic_an"), ("herding", "none"), ("core_high", "il2m")]:
        single_arm = extract_results(
            run_on_small_dataset(
                NOISY_SPEC
                | {"selector": selector, "corrector": corrector, "arms": [{"name": f"{selector}+{corrector}"}]}
            )
        )
        assert all(extract_results(all_arms)[key] == single_arm[key] for key in single_arm)


def test_different_seeds_give_different_metrics():
    first, second = run_on_small_dataset(NOISY_SPEC | {"seeds": 2})
    assert first["metrics"] != second["metrics"]


def test_the_global_random_state_is_neither_used_nor_changed():
    def get_rng_states():
        return torch.get_rng_state().tolist(), np.random.get_state()[1].tolist(), random.getstate()

    first = extract_results(run_on_small_dataset(NOISY_SPEC))
    torch.rand(3), np.random.rand(3), random.random()
    expected_states = get_rng_states()
    assert extract_results(run_on_small_dataset(NOISY_SPEC)) == first
    assert get_rng_states() == expected_states


def test_first_task_teacher_is_independent_of_earlier_stages(write_plugin):
    files = write_plugin("""
        @loss("custom", needs_teacher=True)
        def custom(step):
            drift = (step.features - step.teacher_features).square().mean()
            return nn.functional.cross_entropy(step.logits, step.labels) + drift
    """)
    expected_runs = run_on_small_dataset(make_tiny_spec(loss="custom"), plugins=files)
    assert extract_results(
        run_on_small_dataset(make_tiny_spec(loss="custom", class_orders=[2, 1]), plugins=files)[1:]
    ) == extract_results(expected_runs)
