"""The new-experiment form. No worker runs."""

import io
import json
import re

import numpy as np
import pytest
from playwright.sync_api import expect

from tests.support.dashboard_pages import add_axis, click_button, fill_spec_text, get_column, get_region, submit_form
from tests.support.deployments import make_npz_bytes
from tests.support.services import TOKEN
from tests.support.specs import make_tiny_spec

ON_POSTGRES = True


@pytest.fixture(scope="module", autouse=True)
def server(site):
    site.start_server("api")


def get_plan_items(page, list_name="Arms"):
    return get_region(page, "Plan").get_by_role("list", name=list_name).get_by_role("listitem")


def open_clone_form(site, visit, spec):
    page = visit(f"/experiments/{site.submit(spec)}")
    page.get_by_role("link", name="Clone").click()
    return page


def test_inputs_and_yaml_make_one_spec(site, visit):
    page = visit("/new")
    page.get_by_label("Preset").select_option("standard-cifar100")
    expect(page.get_by_label("Exemplars in all")).to_have_attribute("placeholder", "2000")
    expect(page.get_by_label("Base epochs")).to_have_attribute("placeholder", "200")

    text = "dataset: digits  # small\nselector: random\nmemory: {per_class: 5}\n"
    fill_spec_text(page, text)
    expect(get_plan_items(page)).to_have_text(["random"])
    expect(page.get_by_label("YAML or JSON")).to_have_value(text)
    page.get_by_label("Exemplars in all").press_sequentially("40")
    expect(page.get_by_label("Exemplars per class")).to_have_value("")
    page.get_by_label("Name", exact=True).fill("2027")
    page.get_by_label("Seeds").fill("3, 7")
    click_button(page, "Add an arm")
    page.keyboard.type("custom")
    page.get_by_label("Corrector").select_option("il2m")
    for name, increment in (("halves", "5"), ("uneven", "6, 2, 2")):
        click_button(page, "Add a condition")
        page.keyboard.type(name)
        get_region(page, "Conditions").get_by_label("Classes per task").last.fill(increment)
    expect(get_plan_items(page, "Conditions")).to_have_text(["halves", "uneven"])

    spec = submit_form(page, site)["spec"]
    assert (spec["name"], spec["seeds"]) == ("2027", [3, 7])
    assert [(arm["name"], arm["corrector"], arm["memory"], arm["scenario"]["increment"]) for arm in spec["arms"]] == [
        ("custom", "il2m", {"total": 40}, increment) for increment in (5, [6, 2, 2])
    ]
    page.goto(f"{site.url}/#/new")
    expect(get_plan_items(page)).to_have_text(["baseline", "herding"])


def test_axes_on_a_new_form_make_each_arm_once(visit):
    page = visit("/new")
    add_axis(page, "selector", "random, herding")
    add_axis(page, "corrector", "none, nme")
    expect(get_plan_items(page)).to_have_text(["random+none", "random+nme", "herding+none", "herding+nme"])


def test_validation_errors_are_shown_beside_their_fields(visit):
    page = visit("/new", width=360)
    fill_spec_text(page, json.dumps(make_tiny_spec(arms=[{"name": "a"}, {"name": "b", "corrector": "nope"}])))
    corrector = page.get_by_role("group", name="Arm 2").get_by_label("Corrector")
    expect(corrector).to_have_attribute("aria-invalid", "true")
    click_button(get_region(page, "Plan"), "Arm 2, Corrector")
    expect(corrector).to_be_focused()
    expect(page.locator(".field-error")).to_be_in_viewport()
    corrector.select_option("nme")

    page.get_by_label("Classes per task").fill("0")
    page.get_by_label("Base epochs").fill("many")
    page.get_by_label("Class orders", exact=True).fill("1,000")
    add_axis(page, "", "1, 2")
    expected_errors = [
        "Field: name the field",
        "Classes per task: ",
        "Base epochs: ",
        "Class orders: write 1000 for one number",
    ]
    expect(page.locator(".field-error")).to_contain_text(expected_errors)
    expect(page.get_by_role("button", name="Submit")).to_be_disabled()

    page.get_by_label("Field", exact=True).fill("loss")
    add_axis(page, "loss", "lwf")
    expect(get_region(page, "Grid").locator(".field-error")).to_contain_text("loss has a row already")
    page.reload()
    expect(page.get_by_label("Class orders", exact=True)).to_have_value("1,000")
    expect(page.get_by_label("Values").last).to_have_value("lwf")
    click_button(page, "Start again")
    expect(get_plan_items(page)).to_have_text(["baseline", "herding"])


def test_invalid_spec_text_survives_reload_and_input_change(site, visit):
    page = visit("/new")
    fill_spec_text(page, invalid_text := "dataset: digits\narms: [{name: typed}")
    expect(get_region(page, "The spec as text").locator(".field-error")).to_contain_text("line 2")
    page.get_by_label("Seeds").fill("2")
    page.reload()
    expect(get_region(page, "The spec as text").locator(".field-error")).to_be_visible()
    expect(page.get_by_label("YAML or JSON")).to_have_value(invalid_text)

    fill_spec_text(page, f"{invalid_text}]")
    expect(get_plan_items(page)).to_have_text(["typed"])
    assert submit_form(page, site)["spec"]["seeds"] == [0, 1]


def test_resubmitting_after_a_lost_response_creates_one_experiment(site, visit):
    initial_count = site.get("/experiments")["total"]
    page = visit("/new")
    expect(page.locator(".plan-summary")).to_be_visible()
    page.route("**/v1/experiments?*", lambda route: (route.fetch(), route.abort()), times=1)
    click_button(page, "Submit")
    expect(page.get_by_role("alert")).to_have_text("The service is not answering.")
    submit_form(page, site)
    assert site.get("/experiments")["total"] == initial_count + 1


def test_a_clone_is_the_spec_as_written_and_names_follow_its_fields(site, visit):
    arms = [{"selector": "random", "corrector": "il2m"}, {"method": "icarl"}]
    page = open_clone_form(site, visit, make_tiny_spec(arms=arms, grid={"memory.per_class": [5, 20]}))
    expect(get_region(page, "Grid").get_by_label("Values")).to_have_value("5, 20")
    expect(page.get_by_label("Exemplars per class", exact=True)).to_be_disabled()
    expect(page.get_by_label("Exemplars in all")).to_be_disabled()
    page.get_by_label("Values").fill("10, 20")
    page.get_by_label("Corrector").first.select_option("nme")
    page.get_by_label("Method", exact=True).last.select_option("bic")

    spec = submit_form(page, site)["spec"]
    fields = ("name", "condition", "memory", "corrector")
    assert spec["name"] == "digits (copy)"
    assert [tuple(arm[field] for field in fields) for arm in spec["arms"]] == [
        (name, f"per_class={size}", {"per_class": size}, corrector)
        for size in (10, 20)
        for name, corrector in (("random+nme", {"kind": "nme", "augmented": False}), ("bic", "none"))
    ]


def test_editing_one_axis_leaves_the_others_as_written(site, visit):
    grid = {"scenario.increment": [[3, 3], [2, 4]], "noise": [None, {"kind": "blur", "sigma": 1}]}
    page = open_clone_form(site, visit, make_tiny_spec(grid=grid))
    add_axis(page, "corrector", "none, nme")
    editable_spec = site.get(f"/experiments/{submit_form(page, site)['id']}/written")["spec"]
    assert editable_spec["grid"] == grid | {"corrector": ["none", "nme"]}


def test_preset_retains_the_users_dataset_and_lists_the_overrides(site, visit):
    assert site.http.put("/v1/datasets/moths", content=make_npz_bytes(classes=20)).is_success
    page = visit("/new")
    page.get_by_label("Dataset").select_option("moths")
    page.get_by_label("Base epochs").fill("3")
    page.reload()
    page.get_by_label("Preset").select_option("standard-cifar100")
    expect(page.get_by_label("Network", exact=True).locator("option:checked")).to_have_text("(resnet32)")
    expect(page.get_by_label("Dataset")).to_have_value("moths")
    notice = get_region(page, "Plan").locator(".notice", has_text="overrides the preset")
    expect(notice).to_contain_text(re.compile(r"dataset.*base\.epochs"))


def test_memory_budget_beside_a_memory_axis_gets_a_note(visit):
    page = visit("/new")
    page.get_by_label("Exemplars in all").fill("100")
    add_axis(page, "memory.per_class", "5, 10")
    plan = get_region(page, "Plan")
    expect(plan).to_contain_text("The axis grid.memory.per_class overrides the value of memory.total.")

    arms = [{"name": "own", "memory": {"total": 100}}]
    fill_spec_text(page, json.dumps(make_tiny_spec(arms=arms, grid={"memory.per_class": [5, 10]})))
    expect(plan).to_contain_text("The value of arms.0.memory.total overrides the axis grid.memory.per_class")
    add_axis(page, "memory.total", "100, 200")
    expect(get_region(page, "Grid").locator(".field-error")).to_contain_text("replace the budget of memory.per_class")


def test_zero_epochs_are_rejected_unless_the_method_needs_no_training(visit):
    page = visit("/new")
    page.get_by_label("Base epochs").fill("2")
    page.get_by_label("Epochs per task").fill("0")
    expect(page.locator(".field-error")).to_contain_text("Epochs per task: with 0 epochs no new class is learned")
    expect(page.get_by_role("button", name="Submit")).to_be_disabled()
    click_button(page, "Remove arm 2")
    page.get_by_label("Method", exact=True).select_option("simplecil")
    expect(page.get_by_role("button", name="Submit")).to_be_enabled()


def test_switching_a_checkbox_or_select_back_restores_what_was_entered(visit):
    page = visit("/new")
    page.get_by_label("Class orders", exact=True).fill("3, 7, 9")
    page.get_by_label("until the verdict is settled").check()
    page.get_by_label("Most class orders").fill("12")
    arm = page.get_by_role("group", name="Arm 2")
    arm.get_by_text("Bound, own grid and search").click()
    for field, values in (("training.incremental.lr", "1e-4 to 0.1, log"), ("", "row without a field")):
        click_button(arm, "Search a field")
        page.keyboard.type(field)
        arm.get_by_label("Values").last.fill(values)
    arm.get_by_label("default ranges").check()
    page.get_by_label("Noise", exact=True).select_option("blur")
    page.get_by_label("Noise sigma").fill("2")
    page.get_by_label("Noise", exact=True).select_option("poisson")
    click_button(page, "Add an arm")
    page.reload()

    page.get_by_label("until the verdict is settled").uncheck()
    expect(page.get_by_label("Class orders", exact=True)).to_have_value("3, 7, 9")
    page.get_by_label("until the verdict is settled").check()
    expect(page.get_by_label("Most class orders")).to_have_value("12")
    arm.get_by_label("default ranges").uncheck()
    expect(arm.get_by_label("Values").first).to_have_value("1e-4 to 0.1, log")
    expect(arm.get_by_label("Values").last).to_have_value("row without a field")
    page.get_by_label("Noise", exact=True).select_option("blur")
    expect(page.get_by_label("Noise sigma")).to_have_value("2")


def test_removing_an_arm_retains_the_unparsed_and_inactive_input_of_the_others(visit):
    page = visit("/new")
    arm = page.get_by_role("group", name="Arm 2")
    arm.get_by_text("Bound, own grid and search").click()
    for button, values in (("Search a field", "inactive row"), ("Vary a field of this arm", "unparsed row")):
        click_button(arm, button)
        page.keyboard.press("Tab")
        page.keyboard.type(values)
    arm.get_by_label("default ranges").check()
    click_button(page, "Remove arm 1")

    arm = page.get_by_role("group", name="Arm 1")
    expect(arm.get_by_label("Values")).to_have_value("unparsed row")
    expect(arm.locator(".field-error")).to_have_count(1)
    arm.get_by_label("default ranges").uncheck()
    expect(arm.get_by_label("Values").last).to_have_value("inactive row")


def test_protocol_card_shows_the_network_and_epochs_of_each_condition(site, visit):
    np.savez(
        file := io.BytesIO(),
        images=np.arange(40, dtype=np.uint8).repeat(3072).reshape(40, 32, 32, 3),
        labels=np.arange(40) % 4,
    )
    assert site.http.put("/v1/datasets/photos", content=file.getvalue()).is_success
    page = visit("/new")
    for dataset in ("digits", "photos"):
        click_button(page, "Add a condition")
        get_region(page, "Conditions").get_by_label("Dataset").last.select_option(dataset)
    protocol = get_region(page, "Protocol")
    expect(protocol.get_by_label("Base epochs")).to_have_attribute("placeholder", "varies")
    expect(protocol.get_by_label("Network", exact=True).locator("option:checked")).to_have_text("(varies)")
    expect(get_column(protocol, "Resolved training", "Condition")).to_have_text(["digits", "photos"])
    expect(get_column(protocol, "Resolved training", "Network")).to_have_text(["convnet", "resnet32"])
    expect(get_column(protocol, "Resolved training", "Epochs per task")).to_have_text(["10", "70"])


def test_plan_names_derived_conditions_and_counts_their_arms(visit):
    page = visit("/new")
    arms = [{"name": "a"}, {"name": "b"}, {"name": "a", "noise": {"variance": 0.02}}]
    arms.append({"name": "a", "scenario": {"base": "pretrain", "tasks": 1}})
    fill_spec_text(page, json.dumps(make_tiny_spec(arms=arms)))
    expected_names = ["clean", "variance=0.02", "base=pretrain+tasks=1+clean"]
    expect(get_plan_items(page, "Conditions")).to_have_text(expected_names)
    expect(get_region(page, "Plan")).to_contain_text("4 combinations of 3 conditions and 2 arms")


def test_clone_starts_from_the_study_and_offers_an_unsent_draft(site, visit):
    page = open_clone_form(site, visit, make_tiny_spec(name="original"))
    name = page.get_by_label("Name", exact=True)
    name.fill("unsent")
    page.reload()
    expect(name).to_have_value("unsent")
    page.go_back()
    page.get_by_role("link", name="Clone").click()
    expect(name).to_have_value("original (copy)")
    click_button(page, "Open the draft")
    expect(name).to_have_value("unsent")
    expect(page.get_by_text("This is your unsent draft")).to_be_visible()


def test_field_overridden_by_an_arm_grid_is_disabled(site, visit):
    experiment = site.submit(make_tiny_spec(grid={"selector": ["random", "herding"], "corrector": ["none", "il2m"]}))
    site.post(f"/experiments/{experiment}/extend", {"arms": [{"name": "added", "corrector": "nme"}]})
    page = visit(f"/new?clone={experiment}")
    grid_arm = page.get_by_role("group", name="Arm 1")
    expect(grid_arm.get_by_label("Corrector", exact=True)).to_be_disabled()
    expect(grid_arm.get_by_label("Selector", exact=True)).to_be_disabled()
    expect(grid_arm.get_by_label("Loss", exact=True)).to_be_enabled()
    expect(page.get_by_role("group", name="Arm 2").get_by_label("Corrector", exact=True)).to_be_enabled()


def test_a_value_that_a_new_axis_overrides_is_named_and_can_be_cleared(site, visit):
    page = open_clone_form(site, visit, make_tiny_spec(arms=[{"name": "a", "corrector": "bic_an"}]))
    corrector = page.get_by_label("Corrector", exact=True)
    add_axis(page, "corrector", '{"hidden": 4}, {"hidden": 8}')
    expect(get_plan_items(page)).to_have_count(2)
    expect(corrector).to_be_enabled()  # These levels set an option, and need the arm's kind.

    page.get_by_label("Values").fill("none, il2m")
    expect(corrector).to_be_disabled()
    notice = get_region(page, "Plan").locator(".notice", has_text="overrid")
    expect(notice).to_contain_text("corrector")
    click_button(page, "Clear the overridden corrector")
    expect(notice).to_have_count(0)
    click_button(page, "Add an arm")
    assert corrector.last.is_disabled()
    click_button(get_region(page, "Grid"), "Remove this row")
    expect(corrector.first).to_be_enabled()
    expect(corrector.first).to_have_value("")


def test_clone_pins_dataset_hash_and_warns_of_replaced_dataset(site, visit):
    original = site.http.put("/v1/datasets/birds", content=make_npz_bytes()).json()
    page = open_clone_form(site, visit, make_tiny_spec(dataset="birds"))
    notice = get_region(page, "Plan").locator(".notice", has_text="other images")
    expect(page.locator(".plan-summary")).to_be_visible()
    expect(notice).to_have_count(0)

    assert site.http.put("/v1/datasets/birds?replace=true", content=make_npz_bytes(classes=12)).is_success
    click_button(page, "Start again")
    expect(notice).to_contain_text("birds has other images now. This clone trains on the original")
    expect(page.get_by_label("YAML or JSON")).to_have_value(re.compile(original["hash"]))
    click_button(page, "Use the new images")
    expect(notice).to_contain_text("birds has other images now. This clone trains on them")
    page.get_by_label("Dataset").select_option("digits")
    expect(notice).to_have_count(0)


@pytest.mark.parametrize("change", ["sign out", "sign out in another tab", "open a sign-in link"])
def test_draft_is_cleared_when_the_user_changes(site, visit, change):
    page = visit("/new")
    name = page.get_by_label("Name", exact=True).first
    name.fill("confidential")
    page.reload()
    expect(name).to_have_value("confidential")

    if change == "open a sign-in link":
        page.goto(f"{site.url}/#/new?token={site.post('/tokens', {'name': 'bob'})['token']}")
        expect(page.locator(".badge.user")).to_have_text("bob")
    else:
        tab = page if change == "sign out" else page.context.new_page()
        tab.goto(f"{site.url}/#/new")
        click_button(tab, "Sign out")
        page.get_by_label("Token").fill(TOKEN)  # Several users may share the service's token.
        click_button(page, "Sign in")
    expect(name).to_have_value("")
    assert "confidential" not in page.evaluate("JSON.stringify([{...sessionStorage}, {...localStorage}])")


def test_scenarios_metrics_and_options_survive_the_text_view_and_a_clone(site, visit):
    images = np.random.default_rng(0).integers(0, 256, (80, 8, 8), np.uint8)
    arrays = {"images": images, "labels": np.arange(80) % 4, "domain": np.arange(80) // 40}
    np.savez(file := io.BytesIO(), **arrays)
    response = site.http.put("/v1/datasets/styles", params={"domain_column": "domain"}, content=file.getvalue())
    assert response.is_success, response.text
    page = visit("/new")
    protocol = get_region(page, "Protocol")
    protocol.get_by_text("More training settings").click()
    choices = {"Imbalance order": "shuffled", "Augmentation": "cutout"}
    texts = {
        "Base classes": "4",
        "Shots per class": "5",
        "Imbalance ratio": "0.1",
        "Total bytes": "2000000",
        "Gradient norm limit": "1.5",
        "Warm-up per task": "2",
        "Augmentation size": "0.25",
    }
    for label, choice in choices.items():
        protocol.get_by_label(label, exact=True).select_option(choice)
    for label, text in texts.items():
        protocol.get_by_label(label, exact=True).fill(text)
    protocol.get_by_label("Harmonic accuracy").check()
    text_editor = page.get_by_label("YAML or JSON")
    expect(text_editor).to_have_value(re.compile("harmonic_accuracy"))
    fill_spec_text(page, f"{text_editor.input_value()}seeds: 2\n")
    expect(page.get_by_label("Seeds")).to_have_value("2")
    arm = submit_form(page, site)["spec"]["arms"][1]
    assert (arm["scenario"]["shots"], arm["scenario"]["imbalance"]) == (5, {"ratio": 0.1, "order": "shuffled"})
    assert (arm["memory"], arm["metrics"]) == ({"bytes": 2_000_000}, ["harmonic_accuracy"])
    training = arm["training"]
    assert (training["max_grad_norm"], training["incremental"]["warmup_epochs"]) == (1.5, 2)
    assert (training["augment"]["kind"], training["augment"]["size"]) == ("cutout", 0.25)

    page.get_by_role("link", name="Clone").click()
    for label, value in (choices | texts).items():
        expect(protocol.get_by_label(label, exact=True)).to_have_value(value)
    protocol.get_by_label("Harmonic accuracy").uncheck()
    page.get_by_label("Dataset").select_option("styles")
    page.get_by_label("Class orders", exact=True).fill("2")
    protocol.get_by_label("Scenario", exact=True).select_option("domain")
    expect(protocol.get_by_label("Base classes")).to_have_count(0)
    expect(get_region(page, "Plan")).to_contain_text("2 domain orders")
    protocol.get_by_label("Scenario", exact=True).select_option("")
    expect(protocol.get_by_label("Base classes")).to_have_value("4")
