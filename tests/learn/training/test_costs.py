"""The costs that a run reports, compared with torch's FLOP counter and with counts by hand."""

import copy
import csv
import threading

import pytest
import torch
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from cilcore.learn.kernels import cpu_layers
from cilcore.learn.method.base import Architecture
from cilcore.learn.runtime.flops import count_flops
from cilcore.spec.recipe import ComponentConfig
from tests.support.engine import run_on_small_dataset
from tests.support.specs import make_tiny_spec

SHAPE = (8, 8, 1)
VIT = {"kind": "timm", "name": "test_vit", "pretrained": False, "size": 32}


def count_reference_flops(module, *inputs):
    """Count with gradients and unfused attention, so that torch takes no path that its counter misses."""
    with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
        module(*inputs)
    return counter.get_total_flops()


def build_method(network, method=None):
    method = method and ComponentConfig(kind=method)
    return Architecture(ComponentConfig.from_value(network), SHAPE, 10, method=method).build_method(seed=0).eval()


def count_values(tensors):
    return sum(tensor.numel() for tensor in tensors)


def make_training(epochs):
    return {"base": {"epochs": epochs}, "incremental": {"epochs": epochs}}


def run_arms(**arms):
    runs = run_on_small_dataset(make_tiny_spec(arms=[arm | {"name": name} for name, arm in arms.items()]))
    assert [run["error"] for run in runs] == [None] * len(arms)
    return runs


def test_fft_convolution_counts_as_direct_convolution(monkeypatch):
    monkeypatch.setattr(cpu_layers.CpuConv2d, "_should_use_fft", lambda *_: True)
    plain = nn.Conv2d(32, 32, 3, padding=1)
    cpu_layers.convert_convolutions(fast := copy.deepcopy(plain))
    images = torch.zeros(2, 32, 4, 4)
    assert count_flops(fast, images) == count_reference_flops(plain, images) != count_reference_flops(fast, images)


def test_triton_kernels_are_disabled_only_while_counting():
    body = build_method("resnet32").body
    was_eligible = []
    body.register_forward_hook(lambda *_: was_eligible.append(body.can_use_triton_kernels()))
    with torch.no_grad():
        count_flops(body, torch.zeros(1, 1, 8, 8))
        assert (*was_eligible, body.can_use_triton_kernels()) == (False, True)


def test_fused_attention_is_counted():
    layer = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True).eval()
    tokens = torch.zeros(1, 5, 16)
    assert count_flops(layer, tokens) == count_reference_flops(layer, tokens)


def test_counter_ignores_other_threads():
    matrix = torch.zeros(4, 4)

    def multiply_in_two_threads():
        (thread := threading.Thread(target=torch.mm, args=(matrix, matrix))).start()
        thread.join()
        torch.mm(matrix, matrix)

    assert count_flops(multiply_in_two_threads) == 2 * 4**3


def test_costs_of_methods_that_train_from_scratch():
    network = build_method("convnet")
    width = network.feature_count
    flops = count_reference_flops(network, torch.zeros(1, 1, 8, 8))
    parameter_count = count_values(network.parameters())
    network_bytes = sum(tensor.nbytes for tensor in network.state_dict().values())
    plain, logits, prototypes, mirrored, ewc, der = run_arms(
        plain={},
        logits={"loss": "dark_experience"},
        prototypes={"corrector": "prototypes"},
        mirrored={"prediction": {"mirror": True}},
        ewc={"method": {"kind": "ewc", "samples": 2}, "selector": "none"},
        der={"method": "der"},
    )
    assert (plain["trainable_parameters"], plain["inference_flops"]) == (parameter_count, flops)
    assert plain["total_bytes"] == network_bytes + 50 * 64
    assert logits["total_bytes"] == plain["total_bytes"] + 50 * 10 * 4
    assert prototypes["total_bytes"] == plain["total_bytes"] + 10 * width * 4
    assert (prototypes["inference_flops"], mirrored["inference_flops"]) == (flops + 2 * 10 * width, 2 * flops)
    assert ewc["total_bytes"] == network_bytes + 2 * 4 * parameter_count
    assert [task["inference_flops"] for task in der["tasks"]] == [flops, 2 * flops, 3 * flops]
    frozen_count = 2 * count_values(network.body.parameters())
    assert der["trainable_parameters"] == der["parameters"] - frozen_count


@pytest.mark.slow
def test_costs_of_a_transformer_do_not_depend_on_caches_or_token_pruning():
    network = build_method(VIT)
    head_flops = 2 * 10 * network.feature_count
    body_flops = count_reference_flops(network.body, torch.zeros(1, 1, 8, 8))
    tuned, frozen, untrained, ease = run_arms(
        tuned={"network": VIT},
        frozen={"network": VIT | {"frozen": True}},
        untrained={"network": VIT | {"frozen": True}, "corrector": "prototypes", "training": make_training(0)},
        ease={"network": VIT, "method": "ease", "training": make_training(1)},
    )
    assert {run["inference_flops"] for run in (tuned, frozen)} == {body_flops + head_flops}
    assert frozen["total_bytes"] == tuned["total_bytes"]
    assert (frozen["trainable_parameters"], untrained["trainable_parameters"]) == (
        count_values(network.head.parameters()),
        0,
    )
    assert count_flops(build_method(VIT, "slca"), torch.zeros(1, 1, 8, 8)) == body_flops + head_flops
    assert ease["inference_flops"] == 3 * ease["tasks"][0]["inference_flops"] > 3 * body_flops
    assert 0 < ease["trainable_parameters"] < ease["parameters"] - count_values(network.body.parameters())


def test_a_plugin_that_fails_on_one_image_has_no_flops_but_still_runs(write_plugin):
    plugins = write_plugin("""
        @corrector("squeezing")
        def fit_squeezing(review):
            return lambda features, logits: logits.squeeze()[:, :]
    """)
    (run,) = run_on_small_dataset(make_tiny_spec(corrector="squeezing"), plugins=plugins)
    assert (run["status"], run["inference_flops"]) == ("succeeded", None)


@pytest.mark.slow
def test_the_service_reports_costs_and_prices_frozen_features_by_measurement(api):
    spec = make_tiny_spec(network=VIT | {"frozen": True}, scenario={"increment": 2, "tasks": 1})
    assert api.post("/plan", spec)["feature_seconds"] is None
    experiment = api.run_experiment(spec)
    one_task, all_tasks = (
        api.post("/plan", spec | {"seeds": [1], "scenario": {"tasks": n, "increment": 2}}) for n in (1, 5)
    )
    image_ratio = all_tasks["feature_images"] / one_task["feature_images"]
    assert all_tasks["feature_seconds"] / one_task["feature_seconds"] == pytest.approx(image_ratio)

    (run,) = api.runs(experiment)
    (arm,) = api.get(f"/experiments/{experiment}/summary")["arms"]
    (row,) = csv.DictReader(api.http.get(f"/v1/experiments/{experiment}/export").text.splitlines())
    for cost in ("trainable_parameters", "total_bytes", "inference_flops"):
        assert run[cost] == run["tasks"][-1][cost] == arm[cost] == int(row[cost]) > 0
