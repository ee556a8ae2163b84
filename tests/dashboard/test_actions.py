"""Actions on experiments and datasets. No worker runs unless a test starts one."""

import pytest
from playwright.sync_api import expect

from tests.support.dashboard_pages import assert_verdict, click_button, get_column, get_region
from tests.support.deployments import make_npz_bytes
from tests.support.specs import make_tiny_spec

ON_POSTGRES = True


@pytest.fixture(scope="module", autouse=True)
def servers(site):
    return [site.start_server("api")]


def test_an_extension_is_previewed_and_an_arm_can_be_removed(site, visit):
    arms = [{"name": "plain"}, {"name": "soft", "loss": "distillation"}]
    page = visit(f"/experiments/{site.submit(make_tiny_spec(arms=arms))}/spec")
    click_button(page, "Extend")
    dialog = page.get_by_role("dialog")
    confirm = dialog.get_by_role("button", name="Extend")
    expect(confirm).to_be_disabled()
    click_button(dialog, "Add an arm")
    expect(get_region(dialog, "Plan")).to_contain_text("is the same as plain")
    dialog.get_by_label("Name").fill("plain")
    expect(dialog.get_by_role("alert")).to_contain_text("adds no arm, class order or seed that is new")
    expect(confirm).to_be_disabled()

    dialog.get_by_label("Name").fill("added")
    dialog.get_by_label("Selector").select_option("herding")
    dialog.get_by_label("Class orders in all").fill("2")
    expect(dialog.get_by_role("list", name="New arms")).to_have_text("added")
    expect(dialog.locator("dd").first).to_have_text("6")
    confirm.click()
    expect(get_column(page, "Arms", "Arm")).to_have_text(["plain", "soft", "added"])
    expect(get_column(page, "Arms", "loss")).to_have_text(["cross_entropy", "distillation", "cross_entropy"])

    click_button(page, "Remove soft")
    click_button(page, "Remove the arm")
    expect(page.get_by_text("0 of 4 runs")).to_be_visible()
    expect(get_column(page, "Arms", "Arm")).to_have_text(["plain", "added"])
    click_button(page, "Delete")
    click_button(page, "Delete for good")
    expect(page.get_by_text("No experiments yet")).to_be_visible()


def test_a_dataset_is_previewed_added_shown_and_deleted(site, visit):
    page = visit("/datasets")
    form = get_region(page, "Add a dataset")

    def preview_file(content):
        form.get_by_label("File").set_input_files({"name": "my birds.npz", "mimeType": "", "buffer": content})
        click_button(form, "Preview")

    preview_file(b"not a dataset")
    expect(form.get_by_role("alert")).to_be_visible()
    form.get_by_text("Options for reading it").click()
    form.get_by_label("--size").fill("16")
    preview_file(make_npz_bytes(classes=22))
    expect(get_column(form, "Classes", "Training")).to_have_text(["12"] * 22)
    assert "my-birds" not in [dataset["name"] for dataset in site.get("/datasets")["items"]]

    click_button(form, "Add the dataset")
    expect(page.get_by_role("heading", level=1)).to_have_text("my-birds")
    expect(page.get_by_text("resized to 16 x 16")).to_be_visible()
    expect(get_region(page, "Samples").get_by_role("listitem")).to_have_count(20)
    click_button(page, "Next")
    expect(get_region(page, "Samples").get_by_role("listitem")).to_have_text(["20", "21"])

    experiment = site.submit(make_tiny_spec(dataset="my-birds"))
    click_button(page, "Delete")
    expect(page.get_by_role("alert")).to_contain_text("Unfinished experiments need my-birds")
    site.request_json("DELETE", f"/experiments/{experiment}", expect=(204,))
    click_button(page, "Delete")
    click_button(page, "Delete for good")
    expect(get_column(page, "Datasets", "Name")).not_to_contain_text(["my-birds"])


def test_upload_options_have_the_names_of_the_command_line(site, visit):
    expect(visit("/datasets").get_by_label("--drop-multi-label", exact=True)).to_have_count(1)


def test_upload_defaults_to_the_file_name_and_confirms_replacement(site, visit):
    def count_classes():
        return {dataset["name"]: len(dataset["labels"]) for dataset in site.get("/datasets")["items"]}["cats"]

    def choose_file(file_name):
        form.get_by_label("File").set_input_files(
            {"name": file_name, "mimeType": "", "buffer": make_npz_bytes(classes=6)}
        )

    assert site.http.put("/v1/datasets/cats", content=make_npz_bytes(classes=4)).is_success
    experiment = site.submit(make_tiny_spec(dataset="cats", scenario={"base_classes": 2, "increment": 2}))
    page = visit("/datasets")
    form = get_region(page, "Add a dataset")
    choose_file("cats.npz")
    choose_file("dogs.npz")
    expect(form.get_by_label("Name")).to_have_value("dogs")
    form.get_by_label("Name").fill("cats")
    choose_file("owls.npz")
    expect(form.get_by_label("Name")).to_have_value("cats")

    click_button(form, "Preview")
    click_button(form, "Add the dataset")
    click_button(page.get_by_role("dialog"), "Close")
    assert count_classes() == 4
    click_button(form, "Add the dataset")
    click_button(page.get_by_role("dialog"), "Replace its images")
    page.wait_for_url("**/#/datasets/cats")
    assert count_classes() == 6
    page.get_by_role("link", name="Datasets", exact=True).click()
    expect(page.get_by_role("link", name="cats (replaced)")).to_be_visible()
    site.request_json("DELETE", f"/experiments/{experiment}", expect=(204,))


def test_retry_is_refused_until_the_deleted_dataset_is_added_again(site, visit):
    assert site.http.put("/v1/datasets/moths", content=make_npz_bytes(seed=1)).is_success
    path = f"/experiments/{site.submit(make_tiny_spec(dataset='moths'))}"
    site.post(f"{path}/cancel")
    site.request_json("DELETE", "/datasets/moths")
    page = visit(path)
    click_button(page, "Retry")
    expect(page.get_by_role("alert")).to_contain_text("cannot be retried, since their images of moths are not stored")
    assert site.get(path)["status"] == "cancelled"

    assert site.http.put("/v1/datasets/moths", content=make_npz_bytes(seed=1)).is_success
    click_button(page, "Retry")
    expect(page.locator(".heading .status")).to_have_text("Queued")
    site.request_json("DELETE", path, expect=(204,))


def test_truncated_response_is_retried(site, visit):
    page = visit("/")
    expect(get_region(page, "Workers")).to_contain_text("No worker is running")
    body = site.http.get("/v1/datasets").content
    page.route("**/v1/datasets?*", lambda route: route.fulfill(body=body[: len(body) // 2]), times=1)
    page.get_by_role("link", name="Datasets", exact=True).click()
    expect(page.get_by_role("alert")).to_contain_text("The service is not answering")
    expect(get_column(page, "Datasets", "Name")).to_contain_text(["digits"])


def test_cancel_retry_and_live_progress_across_a_restart(site, servers, visit):
    diverging = {"name": "hot", "training": {"incremental": {"lr": 1e20}}}
    arms = [{"name": "cool"}, diverging, {"name": "other", "selector": "herding"}]
    experiment = site.submit(make_tiny_spec(name="live", arms=arms, class_orders=3))
    page = visit(f"/experiments/{experiment}")
    listing = visit("/")
    status = page.locator(".heading .status")
    expect(page.get_by_text("No worker is running")).to_be_visible()
    expect(page.get_by_text("No results yet")).to_be_visible()

    click_button(page, "Cancel")
    click_button(page, "Cancel the runs")
    expect(status).to_have_text("Cancelled")
    run = visit(f"/runs/{experiment}-0")
    expect(run.locator(".heading .status")).to_have_text("Cancelled")
    click_button(page, "Retry")
    expect(status).to_have_text("Queued")

    servers[0].kill()
    worker = site.start("worker")
    expect(page.get_by_text("The service is not answering. Trying again")).to_be_visible()
    listing.get_by_role("link", name="live").click()
    expect(listing.get_by_role("alert").last).to_contain_text("The service is not answering")
    servers[0] = site.start_server("api")
    expect(listing.get_by_role("heading", level=1)).to_have_text("live")
    listing.go_back()
    site.wait(experiment)

    assert_verdict(page, site.get(f"/experiments/{experiment}/paired"))
    expect(page.locator("#offline")).to_be_hidden()
    expect(get_region(page, "Verdict")).to_contain_text("Excluded 3 of 9 runs: 3 failed.")
    expect(run.locator(".heading .status")).to_have_text("Succeeded")
    expect(listing.get_by_role("listitem").first).to_contain_text("6 of 9 runs · 3 failed")
    expect(listing.get_by_role("table", name="Workers")).to_contain_text("cpu")
    page.get_by_role("link", name="See why").click()
    expect(page.locator(".error-message")).to_contain_text(["not finite"] * 3)
    page.get_by_role("link", name="Log", exact=True).click()
    page.get_by_label("Show").select_option("error")
    expect(get_region(page, "Log").get_by_role("listitem")).to_contain_text(["hot"] * 3)
    expect(get_region(page, "Log").get_by_role("listitem")).to_have_count(3)
    worker.terminate()
