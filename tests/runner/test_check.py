"""`cil check` on correct and incorrect plug-ins."""

from pathlib import Path

import pytest

import cilcore
from cilcore.errors import InvalidInput
from cilcore.runner.check import check_plugin


@pytest.mark.slow
def test_check_passes_the_example_selector(write_plugin):
    file = Path(cilcore.__file__).parents[1] / "examples/own_method/typical.py"
    assert [finding.problem for finding in check_plugin(file, {})] == [None] * 6


@pytest.mark.slow
def test_check_finds_state_in_a_global_and_a_predictor_that_cannot_be_stored(write_plugin):
    (file,) = write_plugin("""
        TASKS = []

        @method("leaky")
        class Leaky(Method):
            def phases(self, task):
                TASKS.append(task.number)
                yield task.phase(lr=0.01 / len(TASKS))

        @corrector("closure")
        def closure(review):
            return lambda features, logits: logits

        @selector("broken")
        def broken(images, count, generator):
            return 1 / 0
    """)
    assert {(finding.component, finding.check) for finding in check_plugin(file, {}) if finding.problem} == {
        ("method leaky", "resumes exactly"),
        ("method leaky", "is the same after another run"),
        ("corrector closure", "exports"),
        ("selector broken", "runs"),
    }
    with pytest.raises(InvalidInput) as raised:
        check_plugin(*write_plugin(""), {})
    assert raised.value.field == str(file)


@pytest.mark.slow
def test_check_finds_cpu_tensors_and_resumes_at_every_task(write_plugin):
    """The arm's generated name would exceed the length limit. Only task 1 depends on the global `TASKS`."""
    (file,) = write_plugin("""
        TASKS = []

        @method("eleven_char" * 9)
        class Faulty(Method):
            def begin_task(self, task):
                TASKS.append(task.number)

            def end_task(self, task):
                task.log_scalar("resumed", task.number == 1 and 0 not in TASKS)

            def loss(self, batch):
                return super().loss(batch) + 0 * (batch.labels + torch.arange(8)).sum()
    """)
    problems = {result.check: result.problem for result in check_plugin(file, {})}
    assert problems["runs"] is None
    assert "before task 1" in problems["resumes exactly"]
    assert f"{file.name}, line" in problems["runs on a simulated GPU"]
