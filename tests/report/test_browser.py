"""The page in Chromium, inside a frame whose parent measures it."""

import html
import json
import os
import re
import shutil
import subprocess

import pytest

from dnc_ext.data import ImageSet
from tests.report.runs import Swatches, clusters, page, result

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
FLAGS = [
    *("--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync"),
    *("--disable-background-networking", "--disable-component-update"),
    *(["--no-sandbox"] if os.geteuid() == 0 else []),
]
WIDTHS = 320, 720, 1200
NAMES = ['<b id="x">"R&D"', r"$\frac{$ {{ 7 }}", "猫 قطة बिल्ली", "caf\udce9", "W" * 200]
MEASURE = """onload = () => {
  const found = [...document.querySelectorAll("iframe")].map(({contentDocument: page}) => ({
    title: page.title,
    overflow: page.documentElement.scrollWidth - page.documentElement.clientWidth,
    active: page.querySelectorAll("script, link, [href], [src]:not([src^='data:']), #x").length,
    legend: [...page.querySelectorAll(".legend bdi")].map(name => name.textContent),
    notes: page.querySelector("#notes li").textContent,
    layers: page.querySelectorAll(".layers figure").length,
    images: [...page.images].map(image => [image.alt, image.naturalWidth, image.width]),
  }));
  document.body.textContent = JSON.stringify(found);
}"""

pytestmark = pytest.mark.skipif(not CHROMIUM, reason="needs Chromium")


@pytest.fixture(scope="module")
def views(tmp_path_factory):
    content, folder = result(), tmp_path_factory.mktemp("browser")
    content["settings"]["data"] = f"images/{NAMES[0]}{NAMES[-1]}"
    content["training"]["notes"] = [NAMES[0]]
    images = ImageSet(Swatches(NAMES, 4))
    checked = clusters(images.labels, 0.1)
    text = page(content, images, kernels=[3, 7, (1, 3), 5, 9] * 10, checked=checked)
    (folder / "report.html").write_bytes(text.encode())
    frames = "".join(f'<iframe src="report.html" width="{width}"></iframe>' for width in WIDTHS)
    (folder / "frames.html").write_text(f"<script>{MEASURE}</script>{frames}")
    options = "--allow-file-access-from-files", f"--user-data-dir={folder / 'profile'}"
    command = [CHROMIUM, *FLAGS, *options, "--dump-dom", (folder / "frames.html").as_uri()]
    done = subprocess.run(command, capture_output=True, encoding="utf-8", timeout=120, check=True)
    (body,) = re.findall("<body>(.*)</body>", done.stdout, re.S)
    return dict(zip(WIDTHS, json.loads(html.unescape(body)), strict=True))


def test_names_stay_text(views):
    view = views[1200]
    assert view["legend"] == [name.replace("\udce9", r"\udce9") for name in NAMES]
    assert view["notes"] == NAMES[0]
    assert NAMES[0] in view["title"]
    assert not view["active"]


@pytest.mark.parametrize("width", WIDTHS)
def test_every_picture_shows_within_the_width(views, width):
    view = views[width]
    assert view["overflow"] == 0
    assert view["layers"] == 50
    assert len(view["images"]) == 2 + 2 + len(NAMES) + 6 * 9 + 50 * 3
    assert all(alt and decoded and shown >= 16 for alt, decoded, shown in view["images"])
