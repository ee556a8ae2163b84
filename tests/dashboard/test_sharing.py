"""Sign-in, share links and ownership."""

import pytest
from playwright.sync_api import expect

from tests.support.dashboard_pages import INSECURE_HOST, assert_verdict, click_button, get_column, get_region
from tests.support.services import TOKEN
from tests.support.specs import make_tiny_spec

ON_POSTGRES = True


@pytest.fixture(scope="module")
def path(site):
    site.start_api_and_worker()
    arms = [{"name": "plain"}, {"name": "nearest", "corrector": "nme"}]
    return f"/experiments/{site.wait(site.submit(make_tiny_spec(name='shared', arms=arms, class_orders=2)))['id']}"


def get_title(page):
    return page.get_by_role("heading", level=1)


def get_heading_buttons(page):
    return page.locator(".heading").get_by_role("button")


def test_sign_in_requires_a_token_and_sign_out_applies_to_all_tabs(site, path, visit):
    page = visit(path, token="wrong-\N{SNOWMAN}")
    expect(page.get_by_role("alert")).to_contain_text("The service did not accept that token.")
    page.keyboard.type(f"{TOKEN}\n")
    expect(get_title(page)).to_have_text("shared")
    second_tab = page.context.new_page()
    second_tab.goto(f"{site.url}/#/?token={TOKEN}")
    expect(get_title(second_tab)).to_have_text("Experiments")
    assert TOKEN not in second_tab.url

    click_button(page, "Sign out")
    expect(get_title(second_tab)).to_have_text("Sign in")
    for tab in (second_tab, page):
        tab.reload()
        expect(get_title(tab)).to_have_text("Sign in")
        assert tab.evaluate("localStorage.length + sessionStorage.length") == 0


def test_pasted_link_signs_in_and_opens_its_view(site, path, visit):
    page = visit("/", token=None)
    page.get_by_label("Token").fill(f"{site.url}/#{path}")
    click_button(page, "Sign in")
    expect(page.get_by_role("alert")).to_have_text("That link contains no token.")
    page.get_by_label("Token").fill(f"{site.url}/#{path}/runs?arm=plain&token={TOKEN}")
    click_button(page, "Sign in")
    expect(get_column(page, "Runs", "Arm")).to_have_text(["plain"] * 2)
    assert TOKEN not in page.url


def test_breadcrumb_retains_the_run_filters(path, visit):
    page = visit(f"{path}/runs?arm=nearest&class_order=2&metric=final_accuracy")
    page.get_by_role("link", name="nearest").click()
    page.get_by_label("Breadcrumbs").get_by_role("link", name="Runs").click()
    expect(get_column(page, "Runs", "Class order")).to_have_text(["2"])
    assert "metric=final_accuracy" in page.url


def test_share_links_are_listed_by_the_start_of_their_token(site, path, visit):
    experiment_path = f"/experiments/{site.submit(make_tiny_spec())}"
    first, second = (site.post(f"{experiment_path}/share")["token"] for _ in range(2))
    page = visit(experiment_path)
    click_button(page, "Share")
    page.get_by_role("row", name=first[:18]).get_by_role("button", name="Revoke").click()
    expect(get_column(page, "Links", "Token")).to_have_text([second[:18]])
    responses = [site.http.get("/v1/access", headers={"Authorization": f"Bearer {token}"}) for token in (first, second)]
    assert [response.status_code for response in responses] == [401, 200]


def test_a_link_over_plain_http_reads_one_experiment_until_it_is_revoked(site, path, visit):
    owner = visit(f"{path}?metric=final_accuracy", host=INSECURE_HOST)
    assert not owner.evaluate("isSecureContext")
    click_button(owner, "Share")
    share_url = owner.get_by_label("Read-only link").input_value()
    click_button(owner, "Copy")
    assert TOKEN not in share_url and INSECURE_HOST in share_url

    reader = visit("/", token=None, host=INSECURE_HOST)
    reader.get_by_label("Token").press("Control+V")
    expect(reader.get_by_label("Token")).to_have_value(share_url)
    reader.goto(share_url)
    assert_verdict(reader, site.get(f"{path}/paired", metric="final_accuracy"))
    expect(get_heading_buttons(reader)).to_have_count(0)
    reader.get_by_text("Download", exact=True).click()
    with reader.expect_download():
        click_button(reader, "Runs, CSV")
    for tab, region_name in (("Spec", "How the arms differ"), ("Log", "Log")):
        reader.get_by_role("link", name=tab, exact=True).click()
        expect(get_region(reader, region_name).locator("td, li").first).to_be_visible()
    reader.get_by_role("link", name="Runs 4").click()
    reader.get_by_role("link", name="plain").first.click()
    reader.reload()
    expect(get_region(reader, "Exemplars").locator("img")).to_have_js_property("naturalWidth", 5 * 66 + 2)
    expect(reader.get_by_role("alert")).to_have_count(0)

    new_tab = reader.context.new_page()
    new_tab.goto(f"http://{INSECURE_HOST}:{site.port}/#/experiments/{site.submit(make_tiny_spec())}")
    expect(get_title(new_tab)).to_have_text("Sign in")
    new_tab.get_by_label("Token").fill(share_url.rpartition("token=")[2])
    click_button(new_tab, "Sign in")
    expect(get_title(new_tab)).to_have_text("shared")

    owner.goto(share_url)
    expect(get_heading_buttons(owner)).to_have_text(["Extend", "Delete", "Share"])
    click_button(owner, "Share")
    click_button(owner, "Revoke")
    expect(owner.get_by_role("table", name="Links")).to_have_count(0)
    reader.reload()
    expect(get_title(reader)).to_have_text("Sign in")


def test_actions_are_shown_only_to_the_owner(site, path, visit):
    page = visit(path, token=site.post("/tokens", {"name": "ada"})["token"], host=INSECURE_HOST)
    page.get_by_role("link", name="Clone").wait_for()
    expect(get_heading_buttons(page)).to_have_count(0)
    page.get_by_role("link", name="Clone").click()
    click_button(page, "Submit")
    expect(get_title(page)).to_have_text("shared (copy)")
    expect(get_heading_buttons(page)).to_contain_text(["Extend", "Delete", "Share"])
    page.get_by_role("link", name="Experiments").click()
    expect(page.get_by_role("listitem").first).to_contain_text("· ada")
