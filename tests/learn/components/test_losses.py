"""Losses, on worked examples."""

import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from cilcore.learn.parts import MASKED, Batch
from cilcore.learn.training.checkpoint import Checkpoint
from cilcore.spec.composed_methods import load_composed_methods
from tests.support.engine import (
    bind_component,
    make_step,
    run_spec,
    to_float_tensor,
)
from tests.support.specs import make_tiny_spec

OLD = [True, True, False, False]
LOG2 = math.log(2)
LOG3 = math.log(3)


def test_sigmoid_distillation_matches_worked_example():
    # Sigmoid outputs: 1/2 for the old class (teacher: 3/4), 3/4 for the label, 1/4 for the other new one, 0 if unseen.
    logits = [[0, math.log(3), -math.log(3), MASKED]]
    teacher = [[math.log(3), 9, 9, 9]]
    batch = make_step(logits, [1], [True, False, False, False], [1, 9, 9, 0], teacher_logits=teacher)
    loss = bind_component("loss", "sigmoid_distillation")
    assert loss(batch).item() == pytest.approx((math.log(2) + 2 * math.log(4 / 3)) / 4)
    exemplar = batch._replace(labels=torch.tensor([0]))  # The teacher's output replaces the label.
    assert loss(exemplar).item() == pytest.approx((math.log(2) + math.log(4) + math.log(4 / 3)) / 4)


def test_lwf_matches_worked_example():
    # Among the new classes the label has 1/2. At temperature 2 the teacher gives (3/4, 1/4), the student (2/3, 1/3).
    logits = [[2 * math.log(2), 0, 5, 5, MASKED]]
    teacher = [[2 * math.log(3), 0, 99, 0, 0]]
    batch = make_step(logits, [2], [True, True, False, False, False], [0, 0, 9, 9, 0], teacher_logits=teacher)
    distillation = -(0.75 * math.log(2 / 3) + 0.25 * math.log(1 / 3))
    assert bind_component("loss", "lwf", weight=3)(batch).item() == pytest.approx(math.log(2) + 3 * distillation)
    with_memory = batch._replace(class_counts=to_float_tensor([1, 1, 9, 9, 0]))
    assert bind_component("loss", "lwf", weight=0)(with_memory).item() == pytest.approx(math.log(2 + 5 / math.exp(5)))


def test_balanced_softmax_matches_worked_example():
    # Equal logits, so the prior decides: an old class with 1 of 1 + 1 + 6 images.
    assert bind_component("loss", "balanced_softmax")(
        make_step([[0, 0, 0, 7]], [0], OLD, [1, 1, 6, 0])
    ).item() == pytest.approx(3 * LOG2)


def test_distillation_matches_worked_example():
    # The student gives (4, 1, 4, 0) / 9, and (2/3, 1/3) among the old at temperature 2; the teacher (3/4, 1/4).
    batch = make_step([[2 * LOG2, 0, 2 * LOG2, MASKED]], [2], OLD, [1, 1, 9, 0], teacher_logits=[[2 * LOG3, 0, 9, 9]])
    cross_entropy = math.log(9 / 4)
    distillation = 0.75 * math.log(1.5) + 0.25 * LOG3
    assert bind_component("loss", "distillation")(batch).item() == pytest.approx(cross_entropy + distillation)
    assert bind_component("loss", "distillation", by_class_share=True)(batch).item() == pytest.approx(
        (cross_entropy + 2 * distillation) / 3
    )
    assert bind_component("loss", "balanced_distillation", weight=2)(batch).item() == pytest.approx(
        math.log(41 / 36) + 2 * distillation
    )


def test_lucir_matches_worked_example():
    # An exemplar at cosine .6 is .3 and 0 short of the margin over new classes at .4 and 0.
    # The features are rotated by 90 and 0 degrees.
    cosines = [[0.6, 0.9, 0.4, 0], [0, 0, 0.1, 0.9]]
    inputs = {"features": [[1, 0], [1, 0]], "teacher_features": [[0, 2], [3, 0]], "scale": 2}
    batch = make_step((2 * np.array(cosines)).tolist(), [0, 2], OLD, [1, 1, 9, 9], **inputs)
    cross_entropy = torch.nn.functional.cross_entropy(batch.logits, batch.labels).item()
    assert bind_component("loss", "lucir")(batch).item() == pytest.approx(cross_entropy + 5 * 0.5 + 0.15)


def test_dark_experience_and_weighted_replay_match_worked_example():
    # The exemplar's two stored logits are off by 1 and 3; later classes are ignored.
    stored = [[1, -3, MASKED, MASKED], [0, 0, 0, 0]]
    batch = make_step([[0, 0, 0, 0], [0, 0, 0, MASKED]], [0, 2], OLD, [1, 1, 1, 1], stored_logits=stored)
    assert bind_component("loss", "dark_experience")(batch).item() == pytest.approx(LOG3 + 0.1 * 5 + 0.5 * 2 * LOG2)
    assert bind_component("loss", "weighted_replay")(batch).item() == pytest.approx(0.8 * LOG3 + 0.2 * 2 * LOG2)


def test_dgr_loss_weights_each_image():
    # Three replayed images at log 4 each, and one new image at log 3.
    batch = make_step([[0, 0, 0, 0]] * 3 + [[0, 0, 0, MASKED]], [0, 1, 0, 2], OLD, [2, 1, 1, 0])
    loss = bind_component("loss", **load_composed_methods()["dgr"].overrides["loss"])
    assert loss(batch).item() == pytest.approx((3 * 0.2 * 2 * LOG2 + 0.8 * LOG3) / 4)


def load_checkpoint(directory, task):
    return Checkpoint.from_bytes(next(directory.rglob(f"{task}-*.safetensors")).read_bytes(), torch.device("cpu"))


@pytest.mark.slow
def test_balanced_softmax_masks_unscored_classes_despite_mask_unseen_false(tmp_path):
    scenario = {"base_classes": 4, "base": "pretrain"}
    training = {"mask_unseen": False, "incremental": {"epochs": 1}}
    run_spec(make_tiny_spec(loss="balanced_softmax", scenario=scenario, training=training), out=tmp_path)
    assert load_checkpoint(tmp_path, 3).extras["mask"].eq(0).tolist() == [False] * 4 + [True] * 6


def test_mixed_loss_equals_cross_entropy_with_soft_labels():
    logits = torch.randn(5, 3, generator=torch.Generator().manual_seed(0))
    labels = torch.tensor([0, 1, 2, 2, 0])
    fields = {"labels": labels, "stored_logits": logits, "mixup_lambda": torch.tensor(0.7), "mask": torch.zeros(3)}
    batch = Batch(**dict.fromkeys(Batch._fields) | fields | {"criterion": bind_component("loss", "cross_entropy")})
    soft = 0.7 * F.one_hot(labels) + 0.3 * F.one_hot(labels.roll(1))
    assert batch.loss(None, logits).item() == pytest.approx(F.cross_entropy(logits, soft).item())
