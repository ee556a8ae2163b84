"""Page helpers that locate tables by their headings, and read charts from their axes and tooltips."""

import re

import numpy as np
from playwright.sync_api import expect

from tests.support.servers import wait_until

INSECURE_HOST = "lab.test"  # The browser maps it to 127.0.0.1, but it is not a secure context.
SCRIPT_NAME = "<img src=x onerror=alert(1)>"
MARKUP_NAME = '<a href="x"><b>b</b></a> &amp; %{y}'


def get_region(page, name):
    return page.get_by_role("region", name=name, exact=True)


def click_button(page, name):
    page.get_by_role("button", name=name, exact=True).click()


def get_column(page, table, heading):
    """Return the cells under `heading` in all tables whose name starts with `table`."""
    tables = page.get_by_role("table", name=re.compile(f"^{table}"))
    expect(tables.first).to_be_visible()
    headings = wait_until(tables.first.locator("th").all_text_contents, 30)  # Empty while the page renders again.
    column_number = headings.index(heading) + 1
    return tables.locator(f"tbody td:nth-child({column_number})")


def parse_numbers(cells):
    texts = [text.replace("\N{MINUS SIGN}", "-") for text in cells.all_text_contents()]
    return [None if text == "n/a" else float(text) for text in texts]


def assert_verdict(page, paired):
    expect(page.locator(".headline")).to_have_text(paired["headline"])
    expect(page.locator(".lead p")).to_have_text(paired["lines"])


def get_chart(page, title, index=0):
    canvas = get_region(page, title).get_by_role("img").locator("> svg").nth(index)
    expect(canvas).to_be_visible()
    return canvas


def get_mark_coordinates(canvas, mark):
    """Return one array per mark, with the pixel coordinates of a line's points or of the tops of its bars."""
    paths = canvas.locator(mark).evaluate_all("paths => paths.map(path => path.getAttribute('d'))")
    pattern = r"H([\d.]+)V([\d.]+)" if mark == ".bars" else r"[ML]([\d.]+),([\d.]+)"
    return [np.array(re.findall(pattern, path), float).reshape(-1, 2) for path in paths]


def read_y_values(canvas, mark=".line"):
    """Return the y values of each mark's points, interpolated from the axis ticks."""
    ticks = canvas.locator("text.y")
    pixels = ticks.evaluate_all("ticks => ticks.map(tick => Number(tick.getAttribute('y')))")
    axis = np.polyfit(pixels, parse_numbers(ticks), 1)
    return [np.polyval(axis, points[:, 1]).tolist() for points in get_mark_coordinates(canvas, mark)]


def read_tooltip(canvas, x, y):
    canvas.hover(position={"x": x, "y": y})
    return canvas.locator("..").get_by_role("tooltip").locator("p").all_text_contents()


def read_cell_tooltip(canvas, row, column):
    """Return the tooltip lines of the heatmap cell at label indices `row` and `column`."""
    x = re.search(r"[\d.]+", canvas.locator("text.x").nth(column).get_attribute("transform"))[0]
    return read_tooltip(canvas, float(x), float(canvas.locator("text.y").nth(row).get_attribute("y")))


def fill_spec_text(page, text):
    expect(page.locator("aside .stack[aria-busy=false]")).to_be_attached()
    page.get_by_label("YAML or JSON").fill(text)


def add_axis(page, field, values):
    click_button(page, "Add an axis")
    page.keyboard.type(field)
    get_region(page, "Grid").get_by_label("Values").last.fill(values)


def submit_form(page, site):
    click_button(page, "Submit")
    page.wait_for_url("**/#/experiments/*")
    return site.get(page.url.partition("#")[2])
