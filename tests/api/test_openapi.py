"""The OpenAPI document is valid, its examples work, and no request generated from it gets a 5xx.

CIL_TEST_EXAMPLES sets the number of generated requests per operation.
"""

import os

import hypothesis
import jsonschema
import openapi_spec_validator
import pytest
import schemathesis
from schemathesis import GenerationMode

from tests.support.services import AUTH_HEADERS, InProcessService
from tests.support.specs import make_tiny_spec

EXAMPLE_COUNT = int(os.environ.get("CIL_TEST_EXAMPLES", "4"))


@pytest.mark.slow
def test_the_document_is_valid(api):
    openapi_spec_validator.validate(api.http.get("/openapi.json").json())


@pytest.mark.slow
def test_every_example_fits_its_schema_and_is_accepted(api, monkeypatch):
    monkeypatch.setattr(api.artifacts, "get_free_bytes", lambda: None)  # Skip the disk space check.
    document = api.app.openapi()
    experiment = api.submit(make_tiny_spec())
    example_count = 0
    for path, methods in document["paths"].items():
        body = methods.get("post", {}).get("requestBody", {}).get("content", {}).get("application/json", {})
        for example in body.get("examples", {}).values():
            jsonschema.validate(example["value"], body["schema"] | {"components": document["components"]})
            api.post(path.removeprefix("/v1").format(experiment_id=experiment), example["value"])
            example_count += 1
    assert example_count >= 8


def run_fuzz_test(operation, experiments_by_service):
    """Send each generated case to every service. Two thirds of the cases use existing ids, to avoid a 404."""

    @hypothesis.seed(1)
    @hypothesis.settings(
        max_examples=EXAMPLE_COUNT,
        database=None,
        deadline=None,
        phases=[hypothesis.Phase.generate],
        suppress_health_check=list(hypothesis.HealthCheck),
    )
    @hypothesis.given(
        operation.as_strategy(GenerationMode.POSITIVE) | operation.as_strategy(GenerationMode.NEGATIVE),
        hypothesis.strategies.sampled_from([True, True, False]),
    )
    def send_request(case, use_existing_ids):
        if use_existing_ids and operation.path in ("/v1/plan", "/v1/experiments") and isinstance(case.body, dict):
            case.body |= {"dataset": "digits", "dataset_hash": None, "preset": None}
        case.headers.pop("Idempotency-Key", None)  # A repeated key gets 409 before the body is validated.
        for service, experiment in experiments_by_service.items():
            ids = {"experiment_id": experiment, "run_id": f"{experiment}-3"} if use_existing_ids else {}
            case.path_parameters |= {name: ids[name] for name in case.path_parameters.keys() & ids}
            response = case.call(headers=AUTH_HEADERS, app=service.app)
            assert response.status_code < 500, f"{service.database.engine.name}: {response.text}"

    send_request()


@pytest.mark.slow
@pytest.mark.timeout(300 + 20 * EXAMPLE_COUNT)
@pytest.mark.parametrize("service", ["postgres"], indirect=True)
def test_generated_requests_get_no_5xx(service, monkeypatch, tmp_path, request):
    spec = make_tiny_spec(grid={"selector": ["none", "random"]}, seeds=2)
    experiments_by_service = {service: service.run_experiment(spec)}
    # Generating the cases is expensive, so one test covers both databases.
    monkeypatch.setenv("CIL_HOME", str(tmp_path / "sqlite-home"))
    monkeypatch.setenv("CIL_DATABASE_URL", "")
    sqlite_service = InProcessService()
    request.addfinalizer(sqlite_service.database.engine.dispose)
    experiments_by_service[sqlite_service] = sqlite_service.run_experiment(spec)
    assert [item.database.engine.name for item in experiments_by_service] == ["postgresql", "sqlite"]
    schema = schemathesis.openapi.from_asgi("/openapi.json", service.app)
    operations = [result.ok() for result in schema.get_all_operations()]
    # Run mutating operations last: without a worker, the event stream of a requeued experiment never ends.
    for operation in sorted(operations, key=lambda operation: ["get", "put", "post", "delete"].index(operation.method)):
        run_fuzz_test(operation, experiments_by_service)
