"""The page in real Chromium, as a user drives it."""

import re
import subprocess
import sys
from contextlib import ExitStack, closing

import pytest
from playwright.sync_api import expect, sync_playwright

from dnc_ext.labeling.app import Page
from dnc_ext.labeling.server import serving
from tests.labeling.piles import COPY, KINDS, NEAR_COPY, kind_of, saved, session_for, write_labels
from tests.report.test_browser import CHROMIUM

pytestmark = pytest.mark.skipif(not CHROMIUM, reason="needs Chromium")

LAPTOP = {"width": 1366, "height": 680}
expect.set_options(timeout=30_000)


class Tab:
    def __init__(self, page):
        self.page, self.at = page, page.locator

    def press(self, *keys):
        for key in keys:
            self.page.keyboard.press(key)

    def enter(self, text):
        self.page.keyboard.type(text)
        self.press("Enter")

    def command(self, text):
        self.press("/")
        self.enter(text)

    def click(self, text, within="body"):
        self.at(within).get_by_role("button", name=text).first.click()

    def settled(self):
        expect(self.at("#saved")).to_contain_text("Saved")
        expect(self.at("#grid")).to_have_attribute("aria-busy", "false")
        return self

    def rows(self):
        return self.settled().at("figure").evaluate_all("all => all.map(f => +f.dataset.row)")

    def current(self):
        return int(self.settled().at("figure[aria-current=true]").get_attribute("data-row"))

    def tile(self, row):
        return self.at(f'figure[data-row="{row}"]')

    def saved(self, table):
        self.settled()
        return saved(table)


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=CHROMIUM, args=["--disable-gpu"])


@pytest.fixture
def visit(browser):
    """Opens a tab. No script may fail in it, and it may ask no other address for anything."""
    faults = []

    def opened(address):
        page = context.new_page()
        page.on("pageerror", faults.append)
        page.on("request", lambda it: it.url.startswith(address) or faults.append(it.url))
        page.goto(address)
        return Tab(page)

    with closing(browser.new_context(viewport=LAPTOP)) as context:
        yield opened
    assert not faults


@pytest.fixture
def serve(pile, table):
    def served(**flags):
        page = Page()
        page.session = stack.enter_context(closing(session_for(pile, table, **flags)))
        return stack.enter_context(serving(page.app))

    with ExitStack() as stack:
        yield served


def truth(rows):
    return {row: kind_of(row) for row in rows}


def test_by_keys_alone(serve, visit, table):
    tab = visit(serve())
    first = tab.rows()
    for row in first[:3]:  # a new name adds its class
        tab.enter(kind_of(row))
    keys = {kind_of(row): str(n + 1) for n, row in enumerate(first[:3])}
    tab.press(*(keys[kind_of(row)] for row in first[3:5]))
    tab.enter(kind_of(first[5])[:2])  # a name's beginning is enough
    assert tab.saved(table) == truth(first[:6])
    expect(tab.tile(first[6]).locator(".guess bdi")).to_have_text(kind_of(first[6]))
    expect(tab.at("#estimate")).to_contain_text("on 6 labels")

    tab.press("Enter", ".", "Shift+ArrowRight", "Shift+ArrowRight", "1")
    three = dict.fromkeys(first[8:11], kind_of(first[0]))
    assert tab.saved(table) == truth(first[:7]) | three
    tab.press("Control+z")
    assert tab.saved(table) == truth(first[:7])
    tab.press("Control+Shift+Z")
    assert tab.saved(table) == truth(first[:7]) | three
    tab.press("Control+z")
    expect(tab.at("figure .guess")).to_have_count(11)

    tab.press("Space")
    expect(tab.at("#large img")).to_have_js_property("naturalWidth", 48)
    assert tab.at("#large img").bounding_box()["height"] > 500
    tab.press("Escape", "Shift+Enter")  # the last label of a page turns it
    labeled = truth(first[:7] + first[8:])
    assert tab.saved(table) == labeled
    assert not {*tab.rows()} & {*first}
    tab.press("[", "Delete")
    del labeled[first[0]]
    assert tab.saved(table) == labeled

    tab.command("merge dog")
    tab.enter("cat")
    expect(tab.at("#classes li")).to_have_count(2)
    tab.command("rename or merge owl")
    tab.enter("bird")
    assert tab.saved(table) == {r: "bird" if k == "owl" else "cat" for r, k in labeled.items()}
    tab.command("view: skipped")
    assert tab.rows() == [first[7]]
    tab.press("=")
    assert {kind_of(row) for row in tab.rows()} == {kind_of(first[7])}


def test_by_mouse(serve, visit, table):
    write_labels(table, range(2, 20), wrong=[3])
    tab, labeled = visit(serve()), saved(table)
    a, b, c, d, e, f, *_ = tab.rows()
    tab.tile(a).locator(".guess").click()
    tab.tile(b).locator("img").click()
    tab.tile(d).locator("img").click(modifiers=["Shift"])
    tab.click("owl", "#classes")
    assert tab.saved(table) == labeled | truth([a]) | dict.fromkeys([b, c, d], "owl")
    tab.click("Undo")
    tab.tile(e).locator("img").dblclick()
    tab.at("#large .other").first.click()
    assert tab.saved(table).keys() - labeled.keys() == {a, e}
    assert saved(table)[e] != kind_of(e)
    tab.click("Undo")
    tab.click("Close", "#large")
    tab.tile(f).hover()
    tab.click("Skip", f'figure[data-row="{f}"]')
    expect(tab.tile(f)).to_contain_text("skipped")

    tab.click("Looks wrong")
    assert tab.rows() == [3]
    tab.tile(3).locator(".guess").click()
    assert tab.saved(table) == truth([*range(2, 20), a])
    expect(tab.at("#empty")).to_have_text("No more labels look wrong.")
    tab.click("Duplicates")
    expect(tab.at("figure")).to_have_count(4)
    assert tab.rows() == [0, COPY, 1, NEAR_COPY]
    tab.at('[title="Show dog"]').click()
    assert {kind_of(row) for row in tab.rows()} == {"dog"}

    tab.click("Fair test")
    row = tab.current()
    expect(tab.at("figure .chip")).to_have_count(0)
    tab.click(kind_of(row), "#classes")
    assert tab.saved(table.with_suffix(".test.csv")) == truth([row])
    assert row not in saved(table)
    expect(tab.at("#estimate")).to_contain_text("fair test of 1 image")


def test_two_tabs_lose_nothing_and_each_undoes_its_own(serve, visit, table):
    write_labels(table, range(3))
    one = visit(address := serve())
    a, b, c, *_ = one.rows()
    other = visit(address).settled()
    one.press("1")
    one.settled()
    other.press("ArrowRight", "2", "3")
    assert other.saved(table) == truth(range(3)) | {a: "cat", b: "dog", c: "owl"}
    expect(one.tile(c).locator(".label")).to_have_text("owl")
    one.press("Control+z")
    assert one.saved(table) == truth(range(3)) | {b: "dog", c: "owl"}


def test_several_labels_an_image(serve, visit, table):
    cells = dict(zip(KINDS, ["cat|pet", "dog|pet", "owl"], strict=True))
    rows = [f"{row:02}.png,{cells[kind_of(row)]}" for row in range(24)]
    table.write_text("\n".join(["file,class", *rows]))
    tab = visit(serve(multi_label=True))
    a, b, c, *_ = tab.rows()
    tab.press("Enter", "4")  # pet is the fourth class
    tab.enter("wild")
    assert tab.current() == b
    tab.press("Enter", "Control+Enter")
    switched = {"cat": "cat|wild", "dog": "dog|wild", "owl": "owl|pet|wild"}[kind_of(b)]
    assert [*map(tab.saved(table).get, (a, b, c))] == [cells[kind_of(a)], switched, "[]"]


def test_fifty_classes_fit_a_laptop_and_their_names_stay_text(serve, visit, table):
    odd = ["<img src=x id=x>", "قطة", "W" * 200]
    names = [*odd, *(f"kind {number}" for number in range(47))]
    table.write_text("file,class\n" + "".join(f"{r:02}.png,{n}\n" for r, n in enumerate(names)))
    tab = visit(serve())
    row = tab.current()
    assert tab.at("#classes bdi").all_text_contents() == sorted(names)
    tab.enter("d 46")
    assert tab.saved(table)[row] == "kind 46"
    tab.enter("N/A")
    expect(tab.at("#message")).to_contain_text("Not saved: in a table, 'N/A' means")
    expect(tab.at("figure .label")).to_have_count(1)
    tab.command("view: labeled")
    tab.press("-", "-")
    expect(tab.at("figure .label")).to_have_count(50)
    assert not tab.at("#x").count()
    extent = "[document.documentElement.scrollWidth, document.documentElement.scrollHeight]"
    assert tab.page.evaluate(extent) == [*LAPTOP.values()]


def test_it_shows_the_progress_and_then_opens(pile, table, visit):
    page = Page()
    page.preparing("Adapting", 30, 1200)
    with serving(page.app) as address:
        tab = visit(address)
        expect(tab.at("#waiting")).to_contain_text(re.compile(r"Adapting\s+30 of 1,200"))
        page.session = session_for(pile, table)
        expect(tab.at("figure")).to_have_count(18)


def test_through_a_kill_and_a_restart(pile, table, adapted, visit, sitting):
    flags = [pile, "--out", table, *adapted, "--no-cache", "--no-browser"]
    command = [sys.executable, "-m", "dnc_ext", "label", *map(str, flags)]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            ready = next(line for line in process.stderr if "Ready at" in line)
            tab = visit(ready.split()[-1])
            a, b, c, d, *_ = tab.rows()
            tab.enter("zebra")
            tab.enter("ant")
            tab.press(".")
            tab.settled()
        finally:
            process.kill()
    tab.press("1")
    expect(tab.at("#message")).to_contain_text("dnc label has stopped")
    expect(tab.tile(d).locator(".label")).to_have_count(0)
    assert saved(table) == {a: "zebra", b: "ant"}

    def go_on(address):
        tab = visit(address)
        new, *_ = rows = tab.rows()
        assert not {a, b, c} & {*rows}
        tab.press("1")
        assert tab.saved(table) == {a: "zebra", b: "ant", new: "zebra"}

    assert sitting(*flags, user=go_on)["labels"] == 3
