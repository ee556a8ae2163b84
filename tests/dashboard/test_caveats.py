"""Every results panel shows the caveats of its API response."""

from playwright.sync_api import expect

from tests.support.dashboard_pages import get_column, get_region
from tests.support.specs import make_tiny_spec

ENDPOINT_BY_PANEL = {
    "Verdict": "paired",
    "Accuracy after each task": "curves",
    "Along the grid": "summary",
    "What each axis does": "effects",
    "Paired differences": "paired",
    "Tukey's HSD": "tukey",
    "Storage and compute": "summary",
    "All metrics": "summary",
}


def assert_caveats(page, site, path):
    for title, endpoint in ENDPOINT_BY_PANEL.items():
        notes = site.get(f"{path}/{endpoint}")["notes"]
        expected = [note["text"].replace("`", "") for note in notes if note["kind"] != "anytime_valid"]
        assert expected
        expect(get_region(page, title).locator(".notice > p")).to_have_text(expected)


def test_an_unfinished_study_has_its_caveats_in_every_panel(site, visit):
    site.start_server("api")
    grid = {"selector": ["random", "herding"], "corrector": ["none", "nme"]}
    experiment = site.submit(make_tiny_spec(grid=grid, class_orders=2))
    path = f"/experiments/{experiment}"
    page = visit(path)
    assert_caveats(page, site, path)  # No run has finished, so each panel is in its empty state.
    expect(get_region(page, "Verdict")).to_contain_text("The study is unfinished, so the tests are anytime-valid.")

    worker = site.start("worker")
    site.wait(experiment)
    worker.terminate()
    worker.wait()
    site.post(f"{path}/extend", {"class_orders": 30})
    page.reload()
    effects = site.get(f"{path}/effects")
    expect(get_region(page, "What each axis does")).to_contain_text(effects["verdict"])
    assert_caveats(page, site, path)
    expect(get_column(page, "All metrics", "Runs")).to_have_text(["2 of 30"] * 4)
    claim = page.get_by_text("remain valid under repeated looks")
    expect(claim).to_have_count(1)
    expect(get_region(page, "Paired differences").locator(".scroll-container + p")).to_have_text(claim.text_content())
    for title in ("Verdict", "Accuracy after each task"):
        expect(get_region(page, title).locator(".footnote")).to_contain_text("do not allow for repeated looks")
    assert not any(effect["reject"] for effect in effects["effects"])
    expect(get_region(page, "What each axis does").get_by_text("Significant", exact=True)).to_have_count(0)
