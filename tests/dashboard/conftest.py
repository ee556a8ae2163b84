import numpy as np
import pytest

from tests.support.dashboard_pages import INSECURE_HOST, MARKUP_NAME, SCRIPT_NAME
from tests.support.servers import require_executable
from tests.support.services import TOKEN, ServiceProcesses
from tests.support.specs import make_tiny_spec

OFFLINE_FLAGS = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-domain-reliability",
    "--disable-sync",
    "--no-pings",
    f"--host-resolver-rules=MAP {INSECURE_HOST} 127.0.0.1, MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import expect, sync_playwright

    chromium = require_executable("chromium")
    expect.set_options(timeout=30_000)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=OFFLINE_FLAGS)


@pytest.fixture(scope="module")
def site(browser, tmp_path_factory, request):
    """`ServiceProcesses` for one module, on Postgres if the module sets `ON_POSTGRES`. No process is started yet."""
    is_on_postgres = getattr(request.module, "ON_POSTGRES", False)
    database = request.getfixturevalue("postgres").create_migrated_database() if is_on_postgres else ""
    processes = ServiceProcesses(tmp_path_factory.mktemp("site"), CIL_LEASE_SECONDS="10", CIL_DATABASE_URL=database)
    processes.migrate_database()
    yield processes
    processes.close()


@pytest.fixture(scope="module")
def study(site):
    """The API path of a finished study: two arms and a bound in two conditions, with HTML in their names."""
    site.start_api_and_worker()
    dataset_path = site.directory / "pictures.npz"
    labels = np.repeat(np.arange(6), 20)
    images = np.random.default_rng(0).integers(0, 100, (120, 8, 8)) + 30 * labels[:, None, None]
    np.savez(dataset_path, images=images.astype(np.uint8), labels=[f"<i>{label}</i>" for label in labels])
    assert site.http.put("/v1/datasets/pictures", content=dataset_path.read_bytes()).is_success
    spec = make_tiny_spec(
        name=SCRIPT_NAME,
        description=MARKUP_NAME,
        dataset="pictures",
        scenario={"base_classes": 2, "increment": 2},
        training={"batch_size": 8, "base": {"epochs": 2}, "incremental": {"epochs": 2}},
        noise={"kind": "gaussian", "variance": 0.01},
        arms=[
            {"name": SCRIPT_NAME},
            {"name": MARKUP_NAME, "corrector": "nme", "metrics": ["calibration_error"]},
            {"name": "joint", "method": "joint", "bound": True},
        ],
        grid={"memory.per_class": [8, 2]},
        class_orders=3,
        seeds=2,
    )
    experiment = site.submit(spec)
    assert site.wait(experiment)["status"] == "succeeded"
    return f"/experiments/{experiment}"


@pytest.fixture
def visit(browser, site):
    """A function that opens a page with empty storage.

    The test fails on a script error, an alert dialog, a Content-Security-Policy violation or an unexpected request.
    """
    contexts = []
    errors = []

    def record_console_error(message):
        if message.type == "error" and not message.text.startswith("Failed to load resource"):
            errors.append(message.text)

    def record_unexpected_request(request):
        allowed_prefixes = tuple(f"{site.url}/{prefix}" for prefix in ("assets/", "v1/", "#"))
        url = request.url.replace(INSECURE_HOST, "127.0.0.1", 1)
        if url != f"{site.url}/" and not url.startswith((*allowed_prefixes, "blob:")):
            errors.append(request.url)

    def open_page(path, token=TOKEN, width=1280, height=900, host="127.0.0.1", **options):
        contexts.append(browser.new_context(viewport={"width": width, "height": height}, **options))
        page = contexts[-1].new_page()
        page.on("console", record_console_error)
        page.on("request", record_unexpected_request)
        page.on("pageerror", errors.append)
        page.on("dialog", lambda alert: (errors.append(alert.message), alert.dismiss()))
        page.goto(
            f"http://{host}:{site.port}/#{path}" + (f"{'&' if '?' in path else '?'}token={token}" if token else "")
        )
        return page

    yield open_page
    for context in contexts:
        context.close()
    assert errors == []
