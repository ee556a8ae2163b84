"""A tuned study makes the same decisions after its worker and API are killed."""

from tests.support.job_stores import TUNED_SPEC, assert_matches_study, get_tuned_study
from tests.support.servers import wait_until


def test_a_killed_worker_and_api_change_no_decision(cluster, tmp_path_factory):
    cluster.migrate_database()
    api = cluster.start_server("api")
    worker = cluster.start("worker", "--lanes", 2)
    experiment = cluster.submit(TUNED_SPEC)
    wait_until(lambda: sum(line.startswith("Task") for line in cluster.get_log_messages(experiment)) > 8, 120)
    for process in api, worker:
        process.kill()
        process.wait()
    cluster.start_server("api")
    cluster.start("worker", "--lanes", 2)
    cluster.wait(experiment, 240)
    assert_matches_study(cluster, experiment, get_tuned_study(tmp_path_factory)[0])
