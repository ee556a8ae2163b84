"""`device: auto` and `precision: auto` are resolved against the registered workers."""

import pytest

from cilcore.storage.sql.queue import worker_registry
from tests.support.specs import make_tiny_spec


def register_worker(api, name, device="cuda", lanes=2, has_bf16=True, cores=8, ttl_seconds=60):
    properties = {"device": device, "device_name": name, "lanes": lanes, "has_bf16": has_bf16, "cores": cores}
    with api.database.write() as connection:
        worker_registry.register_worker(
            connection, ttl_seconds, id=name, host=name, pid=1, capabilities=[], plugins=[], **properties
        )


def resolve_compute(api):
    plan = api.post("/plan", make_tiny_spec(compute={}))
    return plan["spec"]["compute"]["device"], plan["spec"]["compute"]["precision"], " ".join(plan["notes"])


def test_auto_device_follows_the_live_workers(service):
    register_worker(service, "A100", ttl_seconds=-1)
    assert resolve_compute(service)[0] == "cuda"  # The expired GPU worker may be restarting.
    register_worker(service, "large", "cpu")
    register_worker(service, "small", "cpu", cores=2)
    device, _, notes = resolve_compute(service)
    assert device == "cpu"
    assert "GPU worker" in notes
    assert service.app.state.service.get_environment().cores == 2
    waiting_reason = service.experiment(service.submit(make_tiny_spec(compute={"device": "cuda"})))["waiting_for"]
    assert "GPU" in waiting_reason


@pytest.mark.parametrize(("old_gpus", "precision"), [(1, "bf16"), (4, "fp32")])
def test_auto_precision_follows_the_majority_of_slots(api, old_gpus, precision):
    register_worker(api, "A100", lanes=6)
    for index in range(old_gpus):
        register_worker(api, f"T4 {index}", has_bf16=False)
    _, actual, notes = resolve_compute(api)
    assert (actual, f"is {precision}" in notes, "T4 0" in notes) == (precision, True, True)
