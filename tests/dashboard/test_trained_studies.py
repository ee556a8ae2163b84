"""Model downloads, training errors and tuned values, on Postgres with S3."""

import numpy as np
import pytest
import safetensors.numpy
from playwright.sync_api import expect

from tests.support.dashboard_pages import click_button, get_column, get_region, submit_form
from tests.support.deployments import S3Server
from tests.support.specs import make_tiny_spec

ON_POSTGRES = True


@pytest.fixture(scope="module", autouse=True)
def s3_server(site):
    server = S3Server()
    with pytest.MonkeyPatch.context() as monkeypatch:
        for name, value in server.environment.items():
            monkeypatch.setenv(name, value)
        server.make_bucket()
    site.environment = {name: value for name, value in site.environment.items() if not name.startswith("AWS_")}
    site.environment |= server.environment
    site.start_api_and_worker()
    yield server
    site.close()
    server.stop()


def open_first_run(site, visit, experiment_id):
    site.wait(experiment_id)
    return visit(f"/runs/{experiment_id}-0")


def download_file(page, label):
    with page.expect_download() as download_info:
        click_button(page, label)
    return download_info.value


def test_plain_and_resumable_models_are_downloaded_from_s3(site, visit, s3_server):
    from cilcore.learn.model import Model

    page = open_first_run(site, visit, site.submit(make_tiny_spec()))
    plain, resumable = (download_file(page, f"Download the {label}") for label in ("model", "resumable file"))
    assert s3_server.list_object_sizes("stages")
    assert [Model(download.path()).card.exemplars for download in (plain, resumable)] == [0, 50]
    expect(get_region(page, "Model").locator("pre")).to_contain_text(
        [f"cil predict {plain.suggested_filename}", f"cil learn {resumable.suggested_filename}"]
    )


def test_model_of_a_backbone_chosen_in_the_form_has_its_weights(site, visit):
    import timm

    from cilcore.learn.model import Model

    weights = {name: tensor.numpy() for name, tensor in timm.create_model("test_resnet").state_dict().items()}
    assert site.http.put("/v1/weights/own", content=safetensors.numpy.save(weights)).is_success
    page = visit(f"/new?clone={site.submit(make_tiny_spec(selector='none', corrector='prototypes'))}")
    page.get_by_label("Network", exact=True).select_option("timm")
    page.get_by_label("Network name").fill("test_resnet")
    page.get_by_label("Network size").fill("16")
    page.get_by_label("Network frozen").select_option("true")
    page.get_by_label("Network weights").select_option("own")
    page = open_first_run(site, visit, submit_form(page, site)["id"])

    path = download_file(page, "Download the model").path()
    (stored,) = (array for name, array in safetensors.numpy.load_file(path).items() if name.endswith("conv1.0.weight"))
    np.testing.assert_array_equal(stored, weights["conv1.0.weight"])
    assert Model(path).scores(np.zeros((2, 8, 8), np.uint8)).shape == (2, 10)
    expect(get_region(page, "Model").get_by_role("button")).to_have_count(1)  # Without exemplars it is resumable.
    expect(get_region(page, "Model")).to_contain_text("cil learn")


def test_run_without_kept_weights_offers_no_model(site, visit):
    page = open_first_run(site, visit, site.submit(make_tiny_spec(keep="none", seeds=[5])))
    expect(get_region(page, "Model")).to_contain_text("weights were not kept, since its study has keep: none")
    expect(get_region(page, "Model").get_by_role("button")).to_have_count(0)


def test_divergence_error_names_the_effective_rate_and_its_factor(site, visit):
    spec = make_tiny_spec()
    spec["training"] |= {"lr_factors": {"body": 1e6}, "base": {"epochs": 5, "lr": 0.5}}
    expect(open_first_run(site, visit, site.submit(spec)).get_by_role("alert")).to_contain_text(
        "the learning rate of body is 500000, since training.lr_factors.body is 1e+06 and training.base.lr is 0.5"
    )


def test_spec_tab_shows_the_range_and_the_chosen_value(site, visit):
    field = "training.incremental.lr"
    arms = [{"name": "fixed"}, {"name": "tuned", "search": {field: [0.001, 0.003]}}]
    # No worker has a GPU, so this search never starts.
    waiting = site.submit(make_tiny_spec(arms=arms, compute={"device": "cuda"}))
    cells = get_column(visit(f"/experiments/{waiting}/spec"), "Arms", field)
    expect(cells).to_have_text(["0.02", "Not chosen" + "searched: 0.001, 0.003"])

    finished = site.wait(site.submit(make_tiny_spec(arms=arms, tuning={"trials": 2})))["id"]
    (search,) = site.get(f"/experiments/{finished}/trials")["searches"]
    chosen = search["trials"][search["winner"]]["values"][field]
    cells = get_column(visit(f"/experiments/{finished}/spec"), "Arms", field)
    expect(cells).to_have_text(["0.02", f"{chosen}searched: 0.001, 0.003"])
