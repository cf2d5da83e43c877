"""What edits do to the files."""

import csv
import io
import os
import random
import stat

import pytest

from dnc_ext import load_images
from dnc_ext.errors import DncError, InputError
from dnc_ext.labeling.marks import Mark
from tests.labeling.piles import ledger_for, name_of, saved, write_labels
from tests.pictures import save

EXCEL = (
    '\ufeffSurvey of May\r\nSite;Image;Label;Remark\r\n"north";00;cat;"two\r\nlines"\r\n'
    "\r\nsouth;01.png;;  =1+1\r\neast;C:\\old\\02.png;dog\r\nwest;gone.png;;kept\r\n"
)
LISTS = "file,class,note\n00.png,cat|dog,a\n01.png,[],b\n02.png,\"['dog', 'owl']\",c\n03.png,,d\n"
LONG = "file,label,box\n00.png,cat,1\n00.png,dog,2\n01.png,dog,3\n02.png,owl,\n02.png,cat,\n"
FLAGS = "file,cat,site,dog,owl\n00.png,1,a,1,0\n01.png,0,b,0,0\n02.png,0,c,1,1\n03.png,,d,,\n"
ONE_HOT = "file,cat,site,dog\n00.png,1,a,0\n01.png,0,b,1\n03.png,,d,\n"


def give(ledger, row, *label, added=None, test=False):
    return ledger.mark({name_of(row): Mark(label, test)}, added)


def as_commands_read(pile, table, **options):
    images = load_images(pile, labels=table, **options)
    return {name: tuple(sorted(images.labeling.names(n))) for n, name in enumerate(images.names)}


def test_rows_that_are_not_edited_stay_byte_for_byte(pile, table):
    table.write_bytes(EXCEL.encode())
    ledger = ledger_for(pile, table)
    assert ledger.current().training == {"00.png": ("cat",), "02.png": ("dog",)}
    give(ledger, 1, "dog")
    added = give(ledger, 5, "cat")
    expected = EXCEL.replace(";;  =1+1", ";dog;=1+1")
    assert table.read_bytes().decode() == f"{expected};05.png;cat;\r\n"
    ledger.undo(added)
    assert table.read_bytes().decode() == expected


@pytest.mark.parametrize(
    ("text", "multi_label", "kept"),
    [
        ("", False, None),
        ("", True, None),
        ("file,class\n07.png,\n08.png,N/A", False, None),
        (LISTS, True, "note"),
        (LONG, True, "box"),
        (FLAGS, True, "site"),
        (ONE_HOT, False, "site"),
    ],
)
def test_after_any_edits_commands_read_what_the_page_shows(pile, table, text, multi_label, kept):
    def others():
        rows = csv.DictReader(io.StringIO(table.read_text()))
        return [(row["file"], row[kept]) for row in rows if kept and row[kept]]

    table.write_text(text)
    before, draw, changes = others(), random.Random(0), []
    ledger = ledger_for(pile, table, multi_label=multi_label)
    give(ledger, 9, "=odd, name", added="=odd, name")
    for step in range(60):
        classes, row, chance = ledger.current().classes, draw.randrange(6), draw.random()
        label = sorted(
            draw.sample(classes, draw.randint(0, min(3, len(classes))) if multi_label else 1)
        )
        if chance < 0.5 or not changes:
            changes.append(give(ledger, row, *label))
        elif chance < 0.6:
            changes.append(give(ledger, row, f"new {step}", added=f"new {step}"))
        elif chance < 0.7:
            changes.append(ledger.mark({name_of(row): Mark()}))
        elif chance < 0.85:
            changes.append(
                ledger.rename(draw.choice(classes), draw.choice([*classes, f"to {step}"]))
            )
        else:
            changes.append(ledger.undo(draw.choice(changes)))
        assert as_commands_read(pile, table, multi_label=multi_label) == ledger.current().training
        if step % 20 == 19:
            marks, changes = ledger.current(), []
            ledger = ledger_for(pile, table, multi_label=multi_label)
            assert (ledger.current().classes, ledger.current().by_name) == (
                marks.classes,
                marks.by_name,
            )
    assert others() == before


def test_each_layout_of_several_labels_stays(pile, table):
    def edited(text):
        table.write_text(text)
        ledger = ledger_for(pile, table, multi_label=True)
        give(ledger, 0, "cat", "dog", "yak", added="yak")
        ledger.rename("dog", "wolf")
        ledger.mark({"00.png": Mark(("wolf", "yak"))})
        return table.read_text().splitlines()

    assert edited(LISTS)[1:4] == ["00.png,wolf|yak,a", "01.png,[],b", "02.png,owl|wolf,c"]
    table.with_suffix(".page.json").unlink()
    assert [row for row in edited(LONG) if "00" in row] == [
        "00.png,,1",
        "00.png,wolf,2",
        "00.png,yak,",
    ]
    table.with_suffix(".page.json").unlink()
    flags = edited(FLAGS)
    assert flags[:3] == ["file,cat,site,wolf,owl,yak", "00.png,0,a,1,0,1", "01.png,0,b,0,0,0"]
    assert flags[4] == "03.png,,d,,,"


@pytest.mark.parametrize("name", ["target", "File"])
def test_a_class_does_not_title_a_column_that_would_be_misread(pile, table, name):
    table.write_text(FLAGS)
    ledger = ledger_for(pile, table, multi_label=True)
    with pytest.raises(InputError, match="another name"):
        give(ledger, 5, name, added=name)
    with pytest.raises(InputError, match="another name"):
        ledger.rename("owl", name)
    assert table.read_text() == FLAGS
    give(ledger, 5, "path", added="path")  # beside "file", that is no file's title
    assert as_commands_read(pile, table, multi_label=True) == ledger.current().training


def test_names_stay_text_and_come_back(tmp_path, table):
    names = ["=cmd.png", 'a,"b";c.png', "two\nlines.png", os.fsdecode(b"caf\xe9.png"), "猫.png"]
    for name in names:
        save(tmp_path / "odd" / name)
    ledger = ledger_for(tmp_path / "odd", table)
    ledger.mark(dict.fromkeys(names, Mark(("@sum",))), "@sum")
    assert "'=cmd.png,'@sum\n" in table.read_text(encoding="utf-8")
    assert as_commands_read(tmp_path / "odd", table) == dict.fromkeys(names, ("@sum",))


def test_two_files_that_a_table_cannot_tell_apart_do_not_spoil_it(tmp_path, table):
    for name in "a.png", " a.png", "b.png":
        save(tmp_path / "odd" / name)
    ledger = ledger_for(tmp_path / "odd", table)
    ledger.mark({"b.png": Mark(("cat",))}, "cat")
    with pytest.raises(InputError, match="could be"):
        ledger.mark({"a.png": Mark(("cat",))})
    assert as_commands_read(tmp_path / "odd", table) == ledger.current().training


@pytest.mark.parametrize(
    ("name", "why"),
    [
        ("N/A", "no label"),
        ("CAT", "same class"),
        ("cat|yak", "a list"),
        ("cat, dog", "a list"),
        ("a\0", "printable"),
        (" ", "printable"),
    ],
)
@pytest.mark.parametrize("multi_label", [False, True])
def test_a_name_that_the_table_would_not_give_back_is_refused(pile, table, name, why, multi_label):
    write_labels(table, range(3))
    before, ledger = table.read_bytes(), ledger_for(pile, table, multi_label=multi_label)
    with pytest.raises(InputError, match=why):
        give(ledger, 5, name, added=name)
    with pytest.raises(InputError, match=why):
        ledger.rename("owl", name)
    assert table.read_bytes() == before


def test_skips_unused_classes_and_their_order_last_until_the_table_is_deleted(pile, table):
    ledger = ledger_for(pile, table)
    give(ledger, 0, "zebra", added="zebra")
    ledger.mark({"01.png": Mark(skipped=True)}, "ant")
    again = ledger_for(pile, table).current()
    assert (again.classes, again.of("01.png")) == (("zebra", "ant"), Mark(skipped=True))
    table.unlink()
    assert not ledger_for(pile, table).current().by_name


@pytest.mark.parametrize("content", ["{", "[]", '{"format": 2}'])
def test_damaged_notes_are_refused(pile, table, content):
    write_labels(table, range(3))
    table.with_suffix(".page.json").write_text(content)
    with pytest.raises(InputError, match="remove it, which loses no label"):
        ledger_for(pile, table)


def test_a_test_label_stays_in_its_own_table_with_its_group(pile, table):
    table.write_text("file,patient\n00.png,ann\n01.png,bob\n")
    ledger = ledger_for(pile, table, group_column="patient")
    give(ledger, 0, "cat", added="cat")
    give(ledger, 1, "cat", test=True)
    give(ledger, 1, "dog", added="dog")
    ledger.rename("dog", "wolf")
    assert table.read_text() == "file,patient,class\n00.png,ann,cat\n01.png,bob,\n"
    assert table.with_suffix(".test.csv").read_text() == "file,class,patient\n01.png,wolf,bob\n"
    with pytest.raises(InputError, match="gives no image a 'site'"):
        ledger_for(pile, table, group_column="site")


def test_what_another_program_saves_is_kept(pile, table):
    write_labels(table, [0])
    ledger = ledger_for(pile, table)
    write_labels(table, [0, 1])
    give(ledger, 3, "cat")
    assert saved(table) == {0: "cat", 1: "dog", 3: "cat"}
    table.write_text(half := 'file,class\n"00.png')
    with pytest.raises(InputError, match="cannot read line 2"):
        give(ledger, 6, "cat")
    assert table.read_text() == half
    write_labels(table, [2])
    assert ledger.current().training == {"02.png": ("owl",)}


def test_a_skip_keeps_the_label_that_another_tab_has_just_given(pile, table):
    ledger = ledger_for(pile, table)
    give(ledger, 0, "cat", added="cat")
    ledger.mark({name_of(0): Mark(skipped=True)})
    assert saved(table) == {0: "cat"}


def test_undo_leaves_what_was_done_since(pile, table):
    write_labels(table, range(3))
    ledger = ledger_for(pile, table)
    both = ledger.mark(dict.fromkeys(["10.png", "11.png"], Mark(("yak",))), "yak")
    merge = ledger.rename("cat", "owl")
    give(ledger, 11, "dog")
    ledger.undo(both)
    assert ledger.current().classes == ("dog", "owl")
    ledger.undo(merge)
    assert ledger.current().classes == ("cat", "dog", "owl")
    assert saved(table) == {0: "cat", 1: "dog", 2: "owl", 11: "dog"}
    with pytest.raises(InputError, match="no class 'yak' any more"):
        give(ledger, 12, "yak")
    with pytest.raises(InputError, match="has labels"):
        ledger.remove("cat")


def test_an_edit_that_cannot_be_written_does_not_count(pile, table, monkeypatch):
    def full(descriptor):
        raise OSError(28, "No space left on device")

    write_labels(table, range(3))
    ledger = ledger_for(pile, table)
    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", full)
        with pytest.raises(DncError, match="No space"):
            give(ledger, 3, "cat")
    give(ledger, 4, "dog")
    assert list(saved(table)) == [0, 1, 2, 4]
    assert len(ledger.current().training) == 4


def test_a_private_table_behind_a_link_stays_so(pile, table):
    write_labels(real := table.with_name("real.csv"), range(3))
    real.chmod(0o600)
    table.symlink_to(real)
    give(ledger_for(pile, table), 3, "cat")
    assert (table.is_symlink(), stat.S_IMODE(real.stat().st_mode)) == (True, 0o600)
    assert saved(real)[3] == "cat"
