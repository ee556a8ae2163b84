"""`make soak`: three workers, 540 runs, and a SIGKILL every few seconds."""

import random
import time
from collections import Counter

from tests.support.engine import run_spec
from tests.support.specs import extract_results, make_tiny_spec

WORKER_COUNT = 3
KILL_COUNT = 50
STUDY = make_tiny_spec(
    training={"base": {"epochs": 8}, "incremental": {"epochs": 8}},
    grid={"selector": ["random", "herding", "core_high"], "corrector": ["none", "il2m", "bic_an"]},
    class_orders=30,
    seeds=2,
    keep="none",
)


def test_random_worker_kills_do_not_lose_duplicate_or_change_runs(cluster):
    expected = extract_results(run_spec(STUDY, lanes=2))
    rng = random.Random(0)
    cluster.run_cil("migrate")
    cluster.start_server("api")
    experiment = cluster.submit(STUDY)
    kills = 0
    workers = [cluster.start("worker", "--lanes=1") for _ in range(WORKER_COUNT)]
    while kills < KILL_COUNT and cluster.experiment(experiment)["status"] in ("queued", "running"):
        busy = {worker["pid"] for worker in cluster.get("/workers")["items"] if worker["stages"]}
        time.sleep(rng.uniform(0, 1.5))
        if busy_workers := [worker for worker in workers if worker.pid in busy]:
            (target := rng.choice(busy_workers)).kill()
            workers[workers.index(target)] = cluster.start("worker", "--lanes=1")
            kills = kills + 1
    cluster.wait(experiment, 1800)

    runs = cluster.runs(experiment)
    recorded = Counter((r["arm"], str(r["class_order"]), r["seed"]) for r in runs if r["status"] == "succeeded")
    actual = {key: value for result in runs for key, value in extract_results([result]).items()}
    counts = {
        "lost": len(expected.keys() - recorded.keys()),
        "duplicated": sum(count - 1 for count in recorded.values()),
        "changed": sum(actual[key] != expected[key] for key in recorded),
    }
    print(f"\n{len(expected)} runs, {kills} kills: {counts}")
    assert (kills, counts) == (KILL_COUNT, {"lost": 0, "duplicated": 0, "changed": 0})
