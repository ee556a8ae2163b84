"""The run page."""

import json

import numpy as np
import pytest
from playwright.sync_api import expect
from safetensors.numpy import load_file

import cilcore
from tests.support import bundles
from tests.support.dashboard_pages import (
    add_axis,
    click_button,
    fill_spec_text,
    get_chart,
    get_column,
    get_region,
    read_cell_tooltip,
    read_y_values,
    submit_form,
)
from tests.support.deployments import make_npz_bytes, upload_dataset
from tests.support.specs import make_tiny_spec

ON_POSTGRES = True


def get_first_run(site, experiment, **filters):
    return site.get(f"/runs/{site.get(f'{experiment}/runs', **filters)['items'][0]['id']}")


def test_logged_values_and_added_metrics_are_charted(site, study, visit, write_plugin, tmp_path):
    plugins = write_plugin("""
        @method("logging")
        class Logging(Method):
            def loss(self, batch):
                if batch.old.any():
                    batch.log_scalar("<i>old</i>", batch.old.sum())
                return super().loss(batch)

            def end_task(self, task):
                if task.number:
                    task.log_scalar("constructor", task.number)
    """)
    spec = make_tiny_spec(method="logging", metrics=["calibration_error"])
    results = cilcore.run(spec, plugins=plugins, out=tmp_path / "out", progress=False)
    experiment = f"/experiments/{bundles.import_bundle(site, results.export(tmp_path, 'bundle').read_bytes())['id']}"
    page = visit(f"/runs/{get_first_run(site, experiment)['id']}")
    (first,), (second,) = read_y_values(get_chart(page, "<i>old</i> by epoch"))
    assert [first, second] == pytest.approx([4, 7], abs=0.1)
    expect(get_column(page, "Tasks", "constructor")).to_have_text(["n/a", "1.0000", "2.0000"])
    chart = get_chart(visit(f"{experiment}?metric=calibration_error"), "Calibration error after each task")
    assert read_y_values(chart) == [pytest.approx(list(results.curves("calibration_error")["mean"]), abs=0.01)]


def test_run_page_matches_the_api_response(site, study, visit):
    page = visit(f"{study}/runs?seed=1&class_order=2&in=per_class%3D8")
    expect(get_column(page, "Runs", "Arm")).to_have_count(3)
    is_missing = [text == "n/a" for text in get_column(page, "Runs", "Calibration error").all_text_contents()]
    assert is_missing == [True, False, True]  # Only the second arm adds this metric.
    get_column(page, "Runs", "Arm").first.get_by_role("link").click()
    run = get_first_run(site, study, seed=1, class_order=2)
    tasks = run["tasks"]
    details = run["details"]
    order = [label for task in tasks for label in task["classes"]]

    accuracies = [f"{accuracy:.4f}" for task in tasks for accuracy in task["accuracy_per_task"]]
    matrix = get_chart(page, "Accuracy matrix")
    assert [
        read_cell_tooltip(matrix, row, column_index)[1] for row in range(3) for column_index in range(row + 1)
    ] == accuracies
    confusion = get_chart(page, "Confusion matrix")
    expect(confusion.locator("text.y title")).to_have_text(order)
    for actual, predicted, count in details[-1]["confusion"]:
        title, count_text = read_cell_tooltip(confusion, order.index(actual), order.index(predicted))
        assert (title, count_text.split()[0]) == (f"{actual} taken for {predicted}", str(count))
    norms = np.concatenate(read_y_values(get_chart(page, "Head weight norms"), ".bars"))
    assert np.allclose(norms, details[-1]["head_norms"], atol=5e-3)
    shares = [[task["newest_task_share"] for task in details], [1, 1 / 2, 1 / 3]]
    assert np.allclose(read_y_values(get_chart(page, "Predictions for the newest task")), shares, atol=2e-3)
    assert np.allclose(read_y_values(get_chart(page, "Loss by epoch")), [task["loss"] for task in details], atol=1e-2)

    exemplars = get_region(page, "Exemplars")
    exemplars.get_by_label("Task").select_option("1")
    expect(exemplars.get_by_role("listitem")).to_have_text(tasks[1]["classes"] * 2)
    expect(exemplars).to_contain_text(f"{abs(details[1]['mean_margin']):.4f}")
    expect(exemplars.get_by_alt_text("As trained on")).to_have_js_property("naturalWidth", 8 * 66 + 2)
    with page.expect_download() as download_info:
        click_button(page, "Download the model")
    assert load_file(download_info.value.path())

    page.goto(f"{site.url}/#/runs/{run['id']}?task=9")
    expect(exemplars).to_contain_text("Task 9 has none to show")
    expect(exemplars.locator("img")).to_have_count(0)


@pytest.fixture
def open_run_with_classes(site, study, visit):
    """A function that opens a run page with the run's class names and confusion matrix replaced."""

    def open_run(names, confusion):
        run = get_first_run(site, study)
        for task, task_classes in zip(run["tasks"], np.array_split(np.arange(len(names)), 3), strict=True):
            task |= {"classes": task_classes.tolist(), "class_names": [names[label] for label in task_classes]}
        run["details"][-1] |= {"confusion": confusion, "head_norms": [1] * len(names)}
        page = visit("/")
        page.route(f"**/v1/runs/{run['id']}", lambda route: route.fulfill(json=run))
        page.goto(f"{site.url}/#/runs/{run['id']}")
        return page

    return open_run


def test_confusion_matrix_groups_many_classes(open_run_with_classes):
    confusion = [cell for c in range(300) for cell in ((c, c, 3), (c, (c + 3) % 300, 1))]
    matrix = get_chart(open_run_with_classes(list(map(str, range(300))), confusion), "Confusion matrix")
    expect(matrix).to_contain_text("True classes, in groups of 3")
    assert read_cell_tooltip(matrix, 0, 0) == ["0 … 2 taken for 0 … 2", "9 images, 0.7500"]


def test_truncated_class_labels_are_distinct(open_run_with_classes):
    names = [f"a photograph of the {kind}, seen from side {side}" for kind in ("cat", "dog") for side in range(10)]
    page = open_run_with_classes(names, [(label, label, 1) for label in range(20)])
    for title, axis in (("Confusion matrix", "x"), ("Confusion matrix", "y"), ("Head weight norms", "x")):
        labels = (
            get_chart(page, title)
            .locator(f"text.{axis}")
            .evaluate_all("nodes => nodes.map(node => node.firstChild.data)")
        )
        assert len(set(labels)) == 20, labels


def test_mislabelled_exemplars_are_counted_and_explained(site, study, visit):
    run = site.runs(site.wait(site.submit(make_tiny_spec(label_noise=0.4)))["id"])[0]["id"]
    exemplars = get_region(visit(f"/runs/{run}"), "Exemplars")
    count = site.http.get(f"/v1/runs/{run}/exemplars.png").headers["sheet-mislabelled"]
    expect(exemplars).to_contain_text(f"Mislabelled among them{count}")
    expect(exemplars).to_contain_text("A red frame marks an image of another class")


def test_generated_images_and_quality_are_shown_before_and_after_import(site, study, visit):
    upload_dataset(site, "many", make_npz_bytes(classes=33))
    page = visit("/new")
    generator = {"kind": "acgan", "width": 4, "iterations": 1, "batch_size": 4}
    scenario = {"base_classes": 22, "increment": 1}
    fill_spec_text(
        page,
        json.dumps(make_tiny_spec(dataset="many", scenario=scenario, generator=generator, arms=[{"name": "ESGR"}])),
    )
    expect(page.get_by_label("Base classes")).to_have_value("22")
    page.get_by_label("Replay").select_option("mix")
    expect(page.get_by_label("Generator").locator("option:checked")).to_have_text("(acgan)")
    add_axis(page, "generator.lr", "1e-3")
    path = f"/experiments/{site.wait(submit_form(page, site)['id'])['id']}"

    run = get_first_run(site, path)
    page.goto(f"{site.url}/#/runs/{run['id']}")
    panel = get_region(page, "Generated images")
    expect(panel.get_by_label("Task").locator("option")).to_have_text(list(map(str, range(11))))
    expect(panel.get_by_role("listitem")).to_have_text(list(map(str, run["tasks"][10]["classes"])))
    panel.get_by_label("Task").select_option("0")
    expect(panel.get_by_role("listitem")).to_have_count(20)
    click_button(panel, "Next")
    expect(panel.get_by_role("listitem")).to_have_text(list(map(str, run["tasks"][0]["classes"][20:])))
    expect(panel.locator("img")).to_have_js_property("naturalHeight", 2 * 66 + 2)

    imported = bundles.import_bundle(site, site.http.get(f"/v1{path}/bundle").content)
    site.request_json("DELETE", "/datasets/many")
    page.goto(f"{site.url}/#/runs/{site.runs(imported['id'])[0]['id']}")
    expect(page.get_by_text("This run was imported")).to_be_visible()
    expect(panel).to_contain_text(f"Quality{run['details'][10]['generated_accuracy']:.4f}")
    expect(get_region(page, "Exemplars")).to_contain_text("cil dataset add many PATH --size 8")
    expect(page.get_by_role("button", name="Download the model")).to_have_count(0)
