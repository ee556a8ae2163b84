"""A method's extra phases train on more images than the plan counts, which must not push progress past 100%."""

from sqlalchemy import select

from cilcore.storage.files.job_store import FileJobStore
from cilcore.storage.sql.queue import leases
from cilcore.storage.sql.tables import stages
from cilcore_api import submissions
from tests.support.specs import make_tiny_spec


def test_file_store_limits_a_job_to_its_planned_images(api, tmp_path):
    submission = submissions.prepare_submission(api.app.state.service, make_tiny_spec(), fresh=False)
    job_store = FileJobStore(tmp_path, submission.study, submission.plan, submission.plan.runs, "all")
    job = job_store.claim_job()
    job.images_trained = 10**9
    assert job_store.images_done == submission.plan.stages[job.stage.key].images
    job_store.release_job(job)


def test_sql_store_limits_a_job_to_its_planned_images(service):
    service.submit(make_tiny_spec())
    job = service.create_worker()[1].claim_job()
    job.images_trained = 10**9
    with service.database.write() as connection:
        assert leases.renew_lease(connection, job, 60)
        stage = connection.execute(select(stages).where(stages.c.key == job.stage.key)).one()
    assert stage.images_done == stage.images
