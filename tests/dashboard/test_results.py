"""The results tab, on a trained study."""

import json
import re
from urllib.parse import urlencode
from xml.etree import ElementTree

import numpy as np
import pytest
from playwright.sync_api import expect

from tests.support import bundles
from tests.support.dashboard_pages import (
    MARKUP_NAME,
    SCRIPT_NAME,
    assert_verdict,
    click_button,
    fill_spec_text,
    get_chart,
    get_column,
    get_mark_coordinates,
    get_region,
    parse_numbers,
    read_tooltip,
    read_y_values,
    submit_form,
)
from tests.support.specs import make_tiny_spec

DISPLAY_TOLERANCE = 6e-5


def get_expected_values(rows, field):
    return [None if row[field] is None else pytest.approx(row[field], abs=DISPLAY_TOLERANCE) for row in rows]


@pytest.mark.parametrize(
    ("link", "extra_query"),
    [
        ({}, {}),
        ({"metric": "backward_transfer", "alpha": 0.01, "order": 2}, {"class_order": 2}),
        ({"at.memory.per_class": 8, "reference": SCRIPT_NAME}, {"level": "memory.per_class=8"}),
        ({"condition": "per_class=2", "metric": "final_accuracy"}, {}),
        ({"arms": MARKUP_NAME}, {}),
    ],
    ids=["plain", "one order", "level and reference", "condition", "across conditions"],
)
def test_tables_match_the_api_response(site, study, visit, link, extra_query):
    query = {name: value for name, value in link.items() if name not in ("order", "at.memory.per_class")} | extra_query
    paired, tukey = (site.get(f"{study}/{test}", **query) for test in ("paired", "tukey"))
    page = visit(f"{study}?{urlencode(link)}")

    assert_verdict(page, paired)
    rows = [*paired["ranking"], *paired["bounds"]]
    if len(conditions := [item["condition"] for item in paired["conditions"]]) > 1:
        rows.sort(key=lambda row: conditions.index(row["condition"]))
    expect(get_column(page, "Ranking", "Arm").locator("a")).to_have_text([row["name"] for row in rows])
    expect(page.locator("tr.best a")).to_have_text([row["name"] for row in rows if row["among_best"]])
    expect(page.locator("tr.bound a")).to_have_text([row["name"] for row in paired["bounds"]])
    assert parse_numbers(get_column(page, "Ranking", "Mean")) == get_expected_values(rows, "mean")
    assert parse_numbers(get_column(page, "Ranking", "n")) == [row["n"] for row in rows]
    assert parse_numbers(get_column(page, "Paired tests", "Adjusted p")) == get_expected_values(
        paired["pairs"], "p_adj"
    )
    assert parse_numbers(get_column(page, "Tukey's pairs", "Adjusted p")) == get_expected_values(
        tukey["pairs"], "p_adj"
    )
    for test in tukey["conditions"]:
        expect(get_region(page, "Tukey's HSD")).to_contain_text(test["verdict"])
    for caveat in paired["caveats"]:
        expect(get_region(page, "Verdict")).to_contain_text(caveat.replace("`", ""))


def test_charts_match_the_api_response_and_escape_names(site, study, visit):
    page = visit(study)
    curves = site.get(f"{study}/curves")["arms"]
    expect(get_region(page, "Accuracy after each task").locator("h3")).to_have_text(["per_class=8", "per_class=2"])
    lines = [line for index in (0, 1) for line in read_y_values(get_chart(page, "Accuracy after each task", index))]
    assert np.allclose(lines, [[task["mean"] for task in arm["tasks"]] for arm in curves], atol=2e-3)
    expect(get_chart(page, "Accuracy after each task").locator("text.x")).to_have_text(["2", "4", "6"])

    summary = site.get(f"{study}/summary")["arms"]
    means = [arm["metrics"]["average_incremental_accuracy"]["mean"] for arm in summary]
    grid = get_chart(page, "Along the grid")
    assert np.allclose(read_y_values(grid), np.transpose([means[3:], means[:3]]), atol=2e-3)
    assert (
        get_column(page, "All metrics", "Memory").first.inner_text() == "3.1 kB"
    )  # 6 classes of 8 images, 64 bytes each.
    expect(get_column(page, "All metrics", "Parameters").first).to_have_text(re.compile(r"\d"))

    pair = site.get(f"{study}/paired")["pairs"][1]
    page.get_by_role("table", name="Paired tests").get_by_role("button").last.click()
    expect(get_region(page, "Paired differences").locator("h3")).to_contain_text(f"in {pair['condition']}")
    bars = [height for signed in read_y_values(get_chart(page, "Paired differences"), ".bars") for height in signed]
    assert sorted(bars) == pytest.approx(sorted(pair["differences"]), abs=2e-3)

    costs = get_chart(page, "Storage and compute")
    assert np.allclose(read_y_values(costs, ".markers"), np.transpose([means[:3]]), atol=5e-3)
    expect(costs).to_contain_text("Total storage")
    expect(get_chart(page, "Storage and compute", 1).locator("text.x").last).to_contain_text("FLOPs")
    for heading, pattern in {
        "Total storage": "kB$",
        "Inference compute": "FLOPs$",
        "Trainable parameters": "K$",
    }.items():
        expect(get_column(page, "All metrics", heading).first).to_have_text(re.compile(pattern))

    for name in (SCRIPT_NAME, "joint"):
        click_button(get_region(page, "Along the grid"), name)
    expect(grid.locator(".line")).to_have_count(1)
    (line,) = get_mark_coordinates(grid, ".line")
    assert read_tooltip(grid, *line[0])[:2] == [MARKUP_NAME, "per_class=2"]
    expect(page.locator("main img, main b, main svg a")).to_have_count(0)


def test_grid_with_a_failed_level_names_it_and_tests_the_other_levels(site, study, visit):
    grid = {"training.incremental.lr": [0.01, 0.02, 1e30], "corrector": ["none", "nme"]}
    path = f"/experiments/{site.wait(site.submit(make_tiny_spec(grid=grid, class_orders=3)))['id']}"
    page = visit(path, width=360)
    effects = site.get(f"{path}/effects")
    names = [effect["name"] for effect in effects["effects"]]
    assert len(names) == 3
    expect(get_column(page, "Effects", "Effect").locator("> span")).to_have_text(names)
    failed_level = "training.incremental.lr=1e+30"
    expect(get_region(page, "What each axis does")).to_contain_text(f"Excluded {failed_level}, whose runs all failed.")
    expect(get_region(page, "Along the grid")).to_contain_text(f"There is no result for {failed_level}.")
    expect(get_region(page, "Along the grid").get_by_role("button")).to_have_text(["none", "nme"])

    statuses = page.get_by_role("table", name="Ranking").locator("tr:not(.best) .narrow").all_inner_texts()
    assert set(statuses) == {"Significantly worse", "Not tested"}
    p_values = get_column(page, "Paired tests", "Adjusted p")
    assert p_values.first.evaluate("cell => cell.getBoundingClientRect().right") <= 360
    count_lines = (
        "node => { const range = new Range(); range.selectNodeContents(node); return range.getClientRects().length }"
    )
    anova_p_value = get_region(page, "Tukey's HSD").get_by_text(re.compile("^p = "))
    assert {node.evaluate(count_lines) for node in (*p_values.all(), anova_p_value)} == {1}

    page.goto(f"{site.url}/#/runs/{site.get(f'{path}/runs', status='failed')['items'][0]['id']}")
    expect(get_region(page, "Confusion matrix")).to_contain_text("has no result")
    site.request_json("DELETE", path, expect=(204,))


def test_failed_study_and_its_run_promise_no_results(site, study, visit):
    spec = make_tiny_spec(training={"base": {"epochs": 2, "lr": 1e30}}, class_orders=1)
    path = f"/experiments/{site.wait(site.submit(spec))['id']}"
    for page_path, region_name, expected in [
        (path, "Verdict", "No run succeeded"),
        (f"/runs/{site.get(f'{path}/runs')['items'][0]['id']}", "Exemplars", "no exemplars"),
    ]:
        page = visit(page_path)
        expect(get_region(page, region_name)).to_contain_text(expected)
        expect(page.locator(".skeleton")).to_have_count(0)
        expect(page.locator("main")).not_to_contain_text(re.compile(r"\byet\b"))
    site.request_json("DELETE", path, expect=(204,))


def test_one_seed_has_no_sd_and_a_finished_extension_is_the_only_cause(site, study, visit):
    experiment = site.wait(site.submit(make_tiny_spec(grid={"corrector": ["none", "nme"]}, class_orders=1)))["id"]
    page = visit(f"/experiments/{experiment}")
    expect(get_column(page, "All metrics", "Runs")).to_have_text(["1 of 1"] * 2)
    expect(page.locator("main")).not_to_contain_text(re.compile("± SD|t intervals|Too early"))
    site.post(f"/experiments/{experiment}/extend", {"class_orders": 2})
    site.wait(experiment)
    page.reload()
    expected = ["The study was extended after results existed, so the tests are anytime-valid."]
    expect(get_region(page, "Verdict").locator(".notice p")).to_have_text(expected)
    expect(page.locator("main")).not_to_contain_text("unfinished")
    site.request_json("DELETE", f"/experiments/{experiment}", expect=(204,))


def test_settled_study_keeps_its_margin_and_its_notes_follow_the_view(site, study, visit):
    arms = [{"name": "random", "corrector": "nme"}, {"name": "herding", "corrector": "nme", "selector": "herding"}]
    rule = {"until": "settled", "max": 6, "margin": 0.5, "reference": "random"}
    spec = make_tiny_spec(arms=[*arms, {"name": "plain"}], grid={"memory.per_class": [4, 5]}, class_orders=rule)
    path = f"/experiments/{site.wait(site.submit(spec))['id']}"
    page = visit(path)
    verdict = get_region(page, "Verdict")
    expect(verdict.locator(".notice p").first).to_have_text(re.compile("^The sample size depends on a stopping rule"))
    expect(verdict).to_contain_text("settled 4 of 4 pairs")
    pair = page.get_by_role("table", name="Paired tests").get_by_role("row").filter(has_text="herding")
    pair = pair.filter(has_text="random")
    for label, value, expected_note, pair_count in [
        ("Condition", "per_class=4", "of 18 runs", 2),
        ("Alpha", "0.1", "settled 2 of 2 pairs", 2),
        ("Compare", "herding", "settled 1 of 1 pair", 2),
        ("Compare", {"label": "Every pair"}, "settled 2 of 2 pairs", 3),
    ]:
        page.get_by_label(label, exact=True).select_option(**(value if isinstance(value, dict) else {"value": value}))
        expect(page.locator(".body[aria-busy=true]")).to_have_count(0)
        expect(verdict).to_contain_text(expected_note)
        expect(get_column(page, "Paired tests", "Pair")).to_have_count(pair_count)
        expect(pair).to_contain_text("Equal within 0.5")
    site.request_json("DELETE", path, expect=(204,))


def test_hidden_arm_is_part_of_the_view(site, study, visit):
    page = visit(study)
    click_button(get_region(page, "Accuracy after each task"), MARKUP_NAME)
    page.get_by_role("link", name="Spec").click()
    page.get_by_role("link", name="Results").click()
    page.reload()
    page.get_by_text("Download", exact=True).click()
    with page.expect_download() as download_info:
        click_button(page, "Curves, SVG")
    figure_text = "".join(ElementTree.parse(download_info.value.path()).getroot().itertext())
    assert (SCRIPT_NAME[:8] in figure_text, MARKUP_NAME[:8] in figure_text) == (True, False)
    click_button(page, "Share")
    link = page.get_by_label("Read-only link").input_value()
    for tab in (page, visit(link.partition("#")[2], token=None)):
        expect(get_chart(tab, "Accuracy after each task").locator(".line")).to_have_count(2)
        expect(tab.locator(".legend [aria-pressed=false]")).to_have_text([MARKUP_NAME] * 3)
        assert_verdict(tab, site.get(f"{study}/paired"))


def test_domain_study_counts_domain_orders_and_names_tasks_by_domain(site, study, visit):
    rng = np.random.default_rng(0)
    domains = np.tile(["photo", "<b>sketch</b>"], 12)
    arrays = {"x": rng.integers(0, 256, (24, 8, 8), np.uint8), "y": np.arange(24) // 8, "domain": domains}
    arrays = {f"{name}_{split}": array for name, array in arrays.items() for split in ("train", "test")}
    np.savez(site.directory / "styles.npz", **arrays | {"x_test": 255 - arrays["x_test"]})
    content = (site.directory / "styles.npz").read_bytes()
    assert site.http.put("/v1/datasets/styles?domain_column=domain", content=content).is_success
    spec = make_tiny_spec(dataset="styles", scenario="domain", grid={"corrector": ["none", "nme"]}, class_orders=2)
    path = f"/experiments/{site.wait(site.submit(spec))['id']}"
    page = visit(path)
    curves = get_chart(page, "Accuracy after each task")
    expect(curves.locator("text.x")).to_have_text(["1", "2"])
    expect(curves).to_contain_text("Domains seen")
    expect(get_region(page, "All metrics")).to_contain_text("over domain orders")
    expect(page.locator("main")).not_to_contain_text(re.compile("class order", re.IGNORECASE))

    run = site.get(f"{path}/runs")["items"][0]
    page.goto(f"{site.url}/#/runs/{run['id']}")
    names = [task["domain"] for task in run["tasks"]]
    assert sorted(names) == sorted(domains[:2])
    expect(get_column(page, "Tasks", "Domain")).to_have_text(names)
    expect(get_chart(page, "Accuracy matrix").locator("text.x")).to_contain_text(names)
    exemplars = get_region(page, "Exemplars")
    expect(exemplars.get_by_label("Domain").locator("option")).to_have_text(names)
    expect(exemplars.get_by_role("img")).to_have_count(1)
    site.request_json("DELETE", path, expect=(204,))


def test_download_menu_opens_below_its_button_when_the_heading_wraps(study, visit):
    page = visit(study, width=760)
    page.get_by_role("heading", level=1).evaluate("title => title.append(' with a long name'.repeat(3))")
    button = page.locator(".menu > summary")
    button.click()
    button_box, menu_box = button.bounding_box(), page.locator(".menu-items").bounding_box()
    assert button_box["y"] > page.get_by_role("heading", level=1).bounding_box()["y"] + 30
    assert menu_box["x"] + menu_box["width"] == pytest.approx(button_box["x"] + button_box["width"], abs=1)


def test_view_parameters_persist_across_navigation_and_apply_to_downloads(site, study, visit):
    page = visit(study)
    page.get_by_label("Metric", exact=True).select_option("final_accuracy")
    page.get_by_label("Class order", exact=True).select_option("2")
    page.get_by_label("Condition", exact=True).select_option("per_class=2")
    page.go_back()
    expect(page.get_by_label("Condition", exact=True)).to_have_value("")
    expect(page.get_by_label("Metric", exact=True)).to_have_value("final_accuracy")

    page.get_by_role("link", name="Runs 36").click()
    expect(get_column(page, "Runs", "Arm")).to_have_count(36)
    page.get_by_text("Download", exact=True).click()
    with page.expect_download() as download_info:
        click_button(page, "Results, JSON")
    query = {"metric": "final_accuracy", "class_order": 2}
    assert json.loads(download_info.value.path().read_bytes())["tukey"] == site.get(f"{study}/tukey", **query)

    get_column(page, "Runs", "Arm").first.get_by_role("link").click()
    page.get_by_label("Breadcrumbs").get_by_role("link").first.click()
    assert_verdict(page, site.get(f"{study}/paired", **query))
    expect(page.get_by_label("Class order", exact=True)).to_have_value("2")


def test_invalid_query_can_be_reset(site, study, visit):
    page = visit(f"{study}?reference=gone")
    expect(get_region(page, "Verdict").get_by_role("alert")).to_contain_text("gone")
    page.get_by_label("Compare").select_option("")
    assert_verdict(page, site.get(f"{study}/paired"))


def test_every_download_succeeds_and_the_bundle_imports(site, study, visit):
    page = visit(f"{study}?at.memory.per_class=2")
    page.get_by_text("Download", exact=True).click()
    page.get_by_label("Paper layout").select_option("Two columns")
    files = {}
    for item in page.locator(".menu-items button").all():
        with page.expect_download() as download_info:
            item.click()
        files[item.inner_text()] = download_info.value.path()
    assert r"\begin{table*}" in files["Table, LaTeX"].read_text()
    assert files["Tukey's test, PDF"].read_bytes().startswith(b"%PDF")
    assert len(files["Runs, CSV"].read_text().splitlines()) == 1 + 3 * 3 * 2
    assert len(bundles.unpack_bundle(files["Bundle, to import"].read_bytes())["runs"]) == 36

    page.get_by_role("link", name="Experiments").click()
    page.locator("[type=file]").set_input_files(files["Bundle, to import"])
    assert_verdict(page, site.get(f"{study}/paired"))
    assert study not in page.url
    site.request_json("DELETE", page.url.partition("#")[2], expect=(204,))
    expect(page.get_by_role("alert")).to_contain_text("There is no experiment")


def test_failed_panel_shows_the_error_and_retries(study, visit):
    page = visit("/")
    page.route("**/curves*", lambda route: route.fulfill(status=503, json={"detail": "the database is away"}))
    page.get_by_role("link", name=SCRIPT_NAME).click()
    expect(page.get_by_role("alert")).to_contain_text("The database is away.")
    page.unroute("**/curves*")
    assert len(read_y_values(get_chart(page, "Accuracy after each task"))) == 3


def test_form_submits_a_tuned_study_and_its_trials_are_shown(site, study, visit):
    page = visit("/new")
    fill_spec_text(
        page,
        json.dumps(
            make_tiny_spec(arms=[{"name": "forgets", "selector": "none"}, {"name": "tuned", "corrector": "nme"}])
        ),
    )
    arm = page.get_by_role("group", name="Arm 2")
    expect(arm.get_by_label("Name")).to_have_value("tuned")
    arm.get_by_text("Bound, own grid and search").click()
    click_button(arm, "Search a field")
    page.keyboard.type("training.incremental.lr")
    arm.get_by_label("Values").fill("0.001 to 0.02, log")
    page.get_by_label("Trials of each search").fill("3")
    page.get_by_label("until the verdict is settled").check()
    page.get_by_label("Most class orders").fill("4")
    expect(get_region(page, "Plan")).to_contain_text("up to 4 class orders")
    expect(page.get_by_label("Equal within")).to_have_attribute("placeholder", "0.005")
    path = f"/experiments/{site.wait(submit_form(page, site)['id'])['id']}"
    assert_verdict(page, site.get(f"{path}/paired"))

    response = site.get(f"{path}/trials")
    (search,) = response["searches"]
    expect(get_region(page, "Verdict").locator(".notice p")).to_contain_text([*response["lines"], "The stopping rule"])
    assert search["space"]["training.incremental.lr"].items() >= {"low": 0.001, "high": 0.02, "log": True}.items()
    search["warnings"] = search["warnings"] or ["It is at the high end of its range."]
    page.route("**/trials", lambda route: route.fulfill(json=response))
    page.get_by_role("link", name="Trials").click()
    expect(get_region(page, "Tuning").locator("p, .notice")).to_have_text(response["lines"] + search["warnings"])
    expect(get_column(page, "Trials", "State").nth(search["winner"])).to_have_text("Chosen")
    first_scores = [trial["scores"][0] for trial in search["trials"]]
    assert read_y_values(get_chart(page, "Trials"), ".markers")[0] == pytest.approx(first_scores, abs=2e-3)
    site.request_json("DELETE", path, expect=(204,))


def test_runs_that_a_stopping_rule_skipped_are_not_shown_as_failed(site, study, visit):
    arms = [{"name": "healthy"}, {"name": "diverges", "training": {"incremental": {"lr": 1e30, "epochs": 2}}}]
    experiment = site.wait(site.submit(make_tiny_spec(arms=arms, class_orders={"until": "settled", "max": 12})))
    path = f"/experiments/{experiment['id']}"
    counts = experiment["runs"]
    assert counts["skipped"]
    page = visit(path)
    expect(get_region(page, "Verdict")).to_contain_text("Unsettled by the stopping rule: healthy vs diverges.")
    page.get_by_role("link", name=re.compile("^Runs")).click()
    expect(page.locator(".progress")).to_contain_text(f"{counts['failed']} failed · {counts['skipped']} skipped")
    page.get_by_label("Status").select_option("failed")
    expect(get_column(page, "Runs", "Arm")).to_have_text(["diverges"] * counts["failed"])
    page.get_by_label("Status").select_option("skipped")
    expect(get_column(page, "Runs", "Status")).to_have_text(["Skipped"] * counts["skipped"])
    get_column(page, "Runs", "Arm").first.get_by_role("link").click()
    expect(page.locator(".notice.info")).to_contain_text("stopping rule")
    site.request_json("DELETE", path, expect=(204,))


def test_pages_fit_a_narrow_viewport_and_charts_follow_the_theme(site, study, visit):
    page = visit("/", width=360, color_scheme="dark")
    run = f"/runs/{site.get(f'{study}/runs')['items'][0]['id']}"
    region_by_path = {"/new": "Plan", f"{study}/spec": "Resolved spec", f"{study}/log": "Log", run: "Exemplars"}
    region_by_path |= {"/datasets": "Add a dataset", "/datasets/pictures": "Samples", "/": "Workers", study: "Verdict"}
    for path, region_name in region_by_path.items():
        page.goto(f"{site.url}/#{path}")
        expect(get_region(page, region_name)).to_be_visible()
        expect(page.locator(".skeleton")).to_have_count(0)
        assert page.evaluate("document.documentElement.scrollWidth") <= 360, path

    get_column(page, "Ranking", "n").first.evaluate("cell => scrollTo(0, cell.getBoundingClientRect().top)")
    expect(get_column(page, "Ranking", "n").first).to_be_in_viewport(ratio=0.9)
    tick = get_chart(page, "Along the grid").locator("text.x").first
    expect(tick).to_have_css("fill", "rgb(160, 171, 188)")
    page.get_by_role("button", name=re.compile("light theme")).press("Enter")
    expect(tick).to_have_css("fill", "rgb(86, 97, 115)")
