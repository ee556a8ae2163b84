"""Correctors, on worked examples and against scikit-learn and SciPy."""

import math

import numpy as np
import pytest
import torch
from scipy.spatial.distance import mahalanobis
from sklearn.covariance import shrunk_covariance
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.linear_model import Ridge
from sklearn.preprocessing import normalize

from cilcore.errors import CilError
from cilcore.learn.components.correctors.fecam import compute_correlations, transform_features
from cilcore.learn.components.correctors.ranpac import compute_validation_errors
from cilcore.learn.parts import Outputs
from tests.support.engine import (
    bind_component,
    make_outputs,
    make_review,
    run_spec,
    to_float_tensor,
)
from tests.support.specs import make_tiny_spec

LOG2 = math.log(2)
TASKS = [range(1, 3), range(3, 5)]  # Class 0 is a pretraining class, and class 5 is unseen.


def fit_il2m_on_two_tasks(exemplar_logit):
    """Class 0 is a base class. Class 1 was learned with mean logit 8 at confidence 9; class 2 at confidence 12."""
    il2m = bind_component("corrector", "il2m")
    notes = {}
    first = make_outputs([1, 1], logits=[[0, 10, 0], [8, 6, 0]])
    predict = il2m(make_review(range(1, 1), range(1, 2), first, first, classes=3, notes=notes))
    assert predict(None, to_float_tensor([[0, 1, 2]])).tolist() == [[0, 1, 2]]
    second = make_outputs([2], logits=[[0, 0, 12]])
    memory = make_outputs([1, 2], logits=[[0, exemplar_logit, 5], [0, 0, 12]])
    return il2m(make_review(range(1, 2), range(2, 3), second, memory, notes=notes))


def test_il2m_matches_worked_example():
    # The old logit is scaled by 8 / 4 x 12 / 9, unless it is already the largest.
    scores = fit_il2m_on_two_tasks(4)(None, to_float_tensor([[0, 3, 7], [9, 3, 7], [0, 3, 2]]))
    torch.testing.assert_close(scores, to_float_tensor([[0, 8, 7], [9, 8, 7], [0, 3, 2]]))


@pytest.mark.parametrize("mean_logit", [0.001, 0, -4])
def test_il2m_clamps_mean_logits_to_one(mean_logit):
    assert fit_il2m_on_two_tasks(mean_logit)(None, to_float_tensor([[0, 3, 7]]))[0, 1] == pytest.approx(32)


def test_bic_an_step_matches_worked_example():
    memory = make_outputs([1, 2], features=[[2], [-1]], logits=[[0] * 4] * 2)

    def compute_scores(lr):
        fit = bind_component("corrector", "bic_an", epochs=1, lr=lr)
        return fit(make_review(range(1, 2), range(2, 3), None, memory, 4))(
            to_float_tensor([[2], [-1], [3]]), torch.zeros(3, 4)
        )

    before = compute_scores(1e-30)
    after = compute_scores(0.1)
    assert after[:, [0, 3]].isneginf().all()
    # The gradient is the mean of (softmax - one-hot) x (feature, 1), so at x = 3 the two images weigh 7 and -2.
    errors = before[:2, 1:3].softmax(1) - torch.eye(2)
    torch.testing.assert_close(after[2, 1:3], before[2, 1:3] - 0.1 * (7 * errors[0] - 2 * errors[1]) / 2)


@pytest.mark.parametrize("hidden", [0, 16])
def test_bic_an_removes_bias_from_second_task_onward(hidden):
    memory = make_outputs([0, 1] * 40, features=[[3, 0], [0, 3]] * 40, logits=[[0, 9]] * 80)
    fit = bind_component("corrector", "bic_an", hidden=hidden)
    assert fit(make_review(range(1), range(1, 2), None, memory))(*memory[:2]).argmax(1).tolist() == [0, 1] * 40
    assert fit(make_review(range(0), range(2), None, memory))(*memory[:2]).argmax(1).tolist() == [1] * 80


def test_nme_normalizes_before_averaging_and_prototypes_after():
    # Class 0 points at 45 degrees if its images are normalised first, and at 6 if not. Class 1 points at -30.
    images = make_outputs([0, 0, 1], features=[[10, 0], [0, 1], [3**0.5, -1]])
    context = make_review(range(0), range(2), images, images, classes=3, head_weight=torch.zeros(3, 2))
    images = images._replace(logits=torch.zeros(3, 3))
    context.new_images = lambda: images
    context.exemplars = lambda: images
    probe = to_float_tensor([[1, 0]]), torch.zeros(1, 3)
    assert bind_component("corrector", "nme")(context)(*probe)[0].tolist() == pytest.approx(
        [0.5**0.5, 0.75**0.5, -math.inf]
    )
    assert bind_component("corrector", "prototypes")(context)(*probe).argmax() == 0


def test_lda_matches_scikit_learn():
    rng = np.random.default_rng(0)
    labels = np.arange(3).repeat(30)
    features = rng.normal(size=(90, 5)) @ rng.normal(size=(5, 5)) + rng.normal(size=(3, 5))[labels]
    memory = make_outputs(labels.tolist(), features=features.tolist())
    scores = bind_component("corrector", "lda", shrinkage=0.2)(make_review(range(2), range(2, 3), None, memory))(
        *memory[:2]
    )
    oracle = LinearDiscriminantAnalysis(solver="lsqr", shrinkage=0.2).fit(features, labels)
    assert scores.log_softmax(1).numpy() == pytest.approx(oracle.predict_log_proba(features), abs=1e-4)


def test_weight_align_and_logit_adjust_match_worked_example():
    head = {
        "head_weight": to_float_tensor([[3, 4], [0, 1], [6, 0], [0, 0]]),
        "class_counts": to_float_tensor([2, 2, 8, 0]),
    }
    context = make_review(range(2), range(2, 3), classes=4, **head)
    logits = to_float_tensor([[1, 2, 3, 9]])
    assert bind_component("corrector", "weight_align")(context)(None, logits).tolist() == [[1, 2, 1.5, 9]]
    adjusted = bind_component("corrector", "logit_adjust")(context)(None, logits)[0].tolist()
    assert adjusted == pytest.approx([1 - LOG2, 2 - LOG2, 3 - 3 * LOG2, -math.inf])


def generate_clusters(per_class, width=6):
    rng = np.random.default_rng(0)
    labels = np.arange(1, 5).repeat(per_class)
    features = rng.normal(size=(5, width))[labels] + rng.normal(size=(len(labels), width)) * rng.random(width)
    return features.astype(np.float32), labels


def fit_corrector(kind, features, labels, **options):
    """Return the scores of the four classes after both tasks, and the corrector's notes."""
    notes = {}
    logits = torch.zeros(len(labels), 6)
    for new in TASKS:
        in_task = np.isin(labels, new)
        images = Outputs(torch.tensor(features[in_task]), logits[in_task], torch.tensor(labels[in_task]))
        predict = bind_component("corrector", kind, **options)(
            make_review(range(1, new.start), new, images, notes=notes)
        )
    scores = predict(torch.tensor(features), logits).numpy()
    assert (scores[:, [0, 5]] == -np.inf).all()
    return scores[:, 1:5], notes


def test_incremental_ranpac_matches_ridge_regression_on_all_tasks():
    features, labels = generate_clusters(20)
    scores, notes = fit_corrector("ranpac", features, labels, width=50, ridge=3)
    hidden = np.maximum(features @ notes["projection"].numpy(), 0).astype(float)
    expected = Ridge(3, fit_intercept=False).fit(hidden, np.eye(5)[labels][:, 1:]).predict(hidden)
    np.testing.assert_allclose(scores, expected, atol=1e-3)


@pytest.mark.parametrize("width", [5, 80])
def test_ranpac_validation_errors_match_scikit_learn(width):
    (hidden, labels) = generate_clusters(10, width)
    ridges = [0.1, 10, 1000]
    rows = np.random.default_rng(0).permutation(40)
    hidden = hidden[rows]
    targets = np.eye(5, dtype=np.float32)[labels[rows]]
    fits = (Ridge(ridge, fit_intercept=False).fit(hidden[:32], targets[:32]) for ridge in ridges)
    expected = [np.square(fit.predict(hidden[32:]) - targets[32:]).sum() for fit in fits]
    assert compute_validation_errors(torch.tensor(hidden), torch.tensor(targets), ridges) == pytest.approx(
        expected, rel=1e-3
    )


def test_fecam_matches_scipy_mahalanobis_distance():
    features, labels = generate_clusters(8)
    scores = fit_corrector("fecam", features, labels, shrinkage=3)[0]
    unit = normalize(features.astype(float))
    for column in range(4):
        rows = unit[labels == column + 1]
        shrunk = shrunk_covariance(
            np.cov(rows.T), 3 / (1 + 3)
        )  # It differs by a factor, which cancels in correlations.
        precision = np.linalg.inv(shrunk / np.sqrt(np.outer(shrunk.diagonal(), shrunk.diagonal())))
        expected = [-(mahalanobis(row, rows.mean(0), precision) ** 2) for row in unit]
        np.testing.assert_allclose(scores[:, column], expected, rtol=1e-4, atol=1e-6)


def test_fecam_off_diagonal_and_power_match_worked_example():
    # The scatter is [[2, 4], [4, 8]]. Its mean variance of 5 and half its covariance make it [[7, 6], [6, 13]].
    actual = compute_correlations(to_float_tensor([[1, 2], [-1, -2]]), shrinkage=1, off_diagonal=0.5)
    torch.testing.assert_close(actual, to_float_tensor([[1, 6 / 91**0.5], [6 / 91**0.5, 1]]))
    torch.testing.assert_close(
        transform_features(to_float_tensor([[9, -16]]), power=0.5), to_float_tensor([[0.6, -0.8]])
    )


@pytest.mark.parametrize(
    ("kind", "options"), [("ranpac", {"width": 300, "ridge": 1e-8}), ("fecam", {"off_diagonal": 1})]
)
@pytest.mark.parametrize("scale", [1, 1e4])
def test_ranpac_and_fecam_fit_one_image_per_class(kind, options, scale):
    features, labels = generate_clusters(1)
    assert fit_corrector(kind, scale * features, labels, **options)[0].argmax(1).tolist() == [0, 1, 2, 3]


@pytest.mark.parametrize(("kind", "options"), [("ranpac", {"width": 8}), ("fecam", {})])
def test_ranpac_and_fecam_reject_changed_feature_count(kind, options):
    correct = bind_component("corrector", kind, **options)
    notes = {}
    narrow, wide = (Outputs(torch.ones(2, width), torch.zeros(2, 2), torch.tensor([width - 3] * 2)) for width in (3, 4))
    correct(make_review(range(0), range(1), narrow, notes=notes))
    with pytest.raises(CilError, match="3 to 4"):
        correct(make_review(range(1), range(1, 2), wide, notes=notes))


def test_ranpac_and_fecam_outperform_prototypes():
    arms = [{"method": "simplecil"}, {"method": "ranpac", "corrector": {"width": 500}}, {"method": "fecam"}]
    prototypes, *others = (result["metrics"]["final_accuracy"] for result in run_spec(make_tiny_spec(arms=arms)))
    assert min(others) > prototypes + 0.02


def test_plan_estimates_size_of_ranpac_and_fecam_state(api):
    spec = make_tiny_spec(arms=[{"method": "ranpac", "corrector": {"width": 1000}}, {"method": "fecam"}], keep="all")
    planned = api.post("/plan", spec)["disk_bytes"]
    api.run_experiment(spec)
    assert api.get("/disk")["checkpoint_bytes"] == pytest.approx(planned, rel=0.02)
