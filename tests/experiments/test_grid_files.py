"""Grid files, the shipped ones among them, and the tables' text."""

import csv
import io
import re

import pytest
from markdown_it import MarkdownIt

from dnc_ext.adapt import check_method
from dnc_ext.adapt.methods import METHODS
from dnc_ext.cli import main
from dnc_ext.data.benchmarks.cross_domain import BENCHMARKS
from dnc_ext.errors import InputError
from dnc_ext.experiments.grid import paper
from dnc_ext.experiments.grid.adaptation import Adaptation
from dnc_ext.experiments.grid.grid_file import read_grid
from dnc_ext.experiments.grid.markup import Table, as_csv, as_latex, as_markdown
from dnc_ext.experiments.grid.store import cell_key
from dnc_ext.recipes import RECIPES
from dnc_ext.settings.record import flag
from dnc_ext.settings.research import GRIDS

START = 'format = 1\ndataset = "a"\n'


def test_blocks_are_products_and_share_one_baseline():
    cells = read_grid(
        START
        + """seed = [0, 1]
        [[cells]]
        method = ["atoms", "dc-9"]
        l1 = [0, 0.0]
        [[cells]]
        seed = 2
        """
    )
    assert [(cell.flat()["method"], cell.given().get("seed")) for cell in cells] == [
        *[("un-adapted", None), ("atoms", 0), ("atoms", 1)],
        *[("dc-9", 0), ("dc-9", 1), ("atoms", 2)],
    ]


@pytest.mark.parametrize(
    ("text", "cause"),
    [("", "format = 1"), ("format = 2", "upgrade"), ("format = 1", "'dataset' is missing")],
)
def test_bad_start(text, cause):
    with pytest.raises(InputError, match=cause):
        read_grid(text)


@pytest.mark.parametrize(
    ("lines", "cause"),
    [
        ("seed = ", "not valid TOML.*line 3|end of document"),
        ('kind = "other"', "unknown kind"),
        ("seed = []", "is empty"),
        ("seed = true", "seed must be a whole number"),
        ('unlabeled = "5%"', "must be a whole number or a number"),
        ("size = 4", "size must be a whole number from 8"),
        ('method = "a\\nb"', "printable"),
        ("[cells]", r"\[\[cells\]\]"),
        (f"seed = {list(range(999))}\nl1 = {list(range(999))}", "998,001 cells"),
    ],
)
def test_bad_lines(lines, cause):
    with pytest.raises(InputError, match=cause):
        read_grid(START + lines)


def test_settings_without_effect_make_no_further_cells():
    cells = read_grid(START + 'method = ["dc-9", "lora-3"]\nl1 = [0, 1]\nsource = ["b", "c"]')
    found = [
        (cell.flat()["method"], cell.flat()["l1"], cell.flat()["source"]) for cell in cells[1:]
    ]
    assert found == [("dc-9", 0, None), ("dc-9", 1, None), ("lora-3", None, None)]


def test_windows_file_reads_the_same(tmp_path, capsys):
    (tmp_path / "g.toml").write_text(START, encoding="utf-8-sig", newline="\r\n")
    with pytest.raises(SystemExit):
        main(["benchmark", str(tmp_path / "g.toml"), "--show"])
    assert capsys.readouterr().out == START


def test_show_and_unknown_name(capsys):
    for name, status in (("quick", 0), ("slow", 1)):
        with pytest.raises(SystemExit) as stop:
            main(["benchmark", name, "--show"])
        assert stop.value.code == status
    printed = capsys.readouterr()
    assert printed.out == GRIDS["quick"].read_text()
    assert "convnext, " in printed.err


@pytest.fixture(scope="module")
def paper_cells():
    grids = ["convnext", "resnet10", "resnet18-1", "resnet18-5", "resnet18-20", "resnet50"]
    return [cell for name in grids for cell in read_grid(GRIDS[name].read_text())]


def test_shipped_grids_reach_each_published_figure_and_no_other_cell(paper_cells):
    figures = [
        paper.accuracies(c.flat()["model"].partition(".")[0], c.given()) for c in paper_cells
    ]
    assert all(found for cell, found in zip(paper_cells, figures, strict=True) if cell.baseline())
    entries = [row.get(name, "") for row in paper.rows() for name in BENCHMARKS]
    published = [float(side) for entry in entries for side in entry.split("/") if side]
    reached = [value for found in figures for name, value in found.items() if "shot" in name]
    assert sorted(reached) == sorted(published)


def test_papers_grids_decode_no_set_to_more_than_8_gib(paper_cells):
    for cell in paper_cells:
        counts = [BENCHMARKS[cell.dataset].images]
        if source := cell.given().get("source"):
            imagenet = source == "imagenet"
            counts += [
                1000 * cell.flat()["source_per_class"] if imagenet else BENCHMARKS[source].images
            ]
        assert max(counts) * 3 * cell.flat()["size"] ** 2 <= 8 * 2**30


@pytest.mark.parametrize("name", GRIDS)
def test_shipped_grid_names_real_methods(name):
    for cell in read_grid(GRIDS[name].read_text()):
        if cell.kind in ("adapt", "divide"):
            check_method(cell.flat()["method"])


def test_quick_grid_has_every_method_and_recipe():
    cells = [cell for cell in read_grid(GRIDS["quick"].read_text()) if cell.kind == "adapt"]
    assert {re.sub("[0-9]+", "N", cell.flat()["method"]) for cell in cells} == METHODS.keys()
    assert {cell.flat()["recipe"] for cell in cells} == RECIPES.keys()


def test_keys_never_change():
    """Or a finished grid would run again."""
    assert read_grid(START)[1].keyed() == {
        "dataset": "a",
        "model": "resnet18.a1_in1k",
        "unlabeled": 0.2,
        "episodes": 600,
        "classifier": "probe",
        "method": "atoms",
        "recipe": "neighbors",
        "l1": 1e-6,
        "seed": 0,
    }
    assert (
        cell_key({"settings": {"l1": 1e-6, "dataset": "é"}, "kind": "adapt"}) == "5dc4c7bf4763fa41"
    )


def test_a_new_setting_joins_a_key_only_away_from_its_default():
    class Blurred(Adaptation):
        blur: float = flag(0.5, "The share of the views that are blurred.")

    stored = Adaptation(dataset="a").keyed()
    assert Blurred(dataset="a").keyed() == stored
    assert Blurred(dataset="a", blur=0.0).keyed() == stored | {"blur": 0.0}


NAMES = [
    "=1+1",
    " @x",
    "a|b",
    "<b>c</b>",
    "*d* _e_ f_g",
    "[h](i)",
    "`j`",
    "$k$ ~~l~~",
    "&amp;",
    "m\\",
]


def test_names_stay_text_in_csv():
    rows = list(csv.reader(io.StringIO(as_csv([["name"], [*NAMES, -1.5]]))))
    assert rows[1] == ["'=1+1", "' @x", *NAMES[2:], "-1.5"]


def test_names_stay_text_in_markdown():
    text = as_markdown(NAMES[3], [Table("t", ["name"], [[name] for name in NAMES], labels=1)])
    tokens = MarkdownIt().enable(["table", "strikethrough"]).parse(text)
    pieces = [piece for token in tokens for piece in token.children or ()]
    assert {piece.type for piece in pieces} == {"text"}
    assert [piece.content for piece in pieces] == [NAMES[3], "t:", "name", *map(str.strip, NAMES)]


def test_markdown_keeps_figures_as_written_and_aligns_them_right():
    rows = [["007", "1.0e-06"], ["b", "10,896"]]
    tables = [Table("t", ["name", "value"], each, labels=1) for each in (rows, [])]
    page = MarkdownIt().enable("table").render(as_markdown("", tables))
    assert page.count("<table>") == 2
    assert re.findall(r'<td style="text-align:(\w+)">(.*?)<', page) == [
        pair for row in rows for pair in zip(("left", "right"), row, strict=True)
    ]


def test_names_stay_text_in_latex():
    text = as_latex("", [Table("t", ["name"], [[r"[a]--\input{b} 5% & c_d^$#~"]], labels=1)])
    assert (
        r"{[}a{]}-{}-\textbackslash{}input\{b\} 5\% \& c\_d\textasciicircum{}\$\#"
        r"\textasciitilde{} \\"
    ) in text.splitlines()
