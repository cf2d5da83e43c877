"""Which images each view shows, and the estimate."""

import time

import pytest
from sklearn.neighbors import NearestNeighbors

from dnc_ext.data import Labels
from dnc_ext.inference import near_copies
from dnc_ext.labeling import views
from dnc_ext.labeling.copies import Copies
from dnc_ext.labeling.marks import Mark
from tests.labeling.piles import (
    BLANK,
    COPY,
    COUNT,
    NEAR_COPY,
    features,
    kind_of,
    name_of,
    session_for,
    write_labels,
)


def view(session, name, of=None, shown=(), seen=(), count=COUNT):
    asked = views.Asked(name, of, list(shown), list(seen), count)
    return views.view(session, session.ledger.current(), asked)


def rows(*arguments, **options):
    return [tile["row"] for tile in view(*arguments, **options)["coming"]]


def test_the_first_images_cover_the_kinds(pile, table):
    found = view(session_for(pile, table), "next", count=3)["coming"]
    assert len({kind_of(tile["row"]) for tile in found}) == 3
    assert not any(tile["guess"] for tile in found)


@pytest.mark.parametrize("name", ["next", "test"])
def test_nothing_is_offered_twice_nor_a_blank_or_a_copy(pile, table, name):
    write_labels(table, [COPY, 1, 2])
    session = session_for(pile, table)
    session.ledger.mark({"03.png": Mark(skipped=True), "04.png": Mark(("dog",), test=True)})
    offered = rows(session, name, shown=[5], seen=[6])
    assert sorted(offered) == [row for row in range(7, COUNT) if row not in (COPY, BLANK)]
    assert rows(session, "skipped") == [3]


def test_the_guesses_and_the_next_images_follow_a_label(pile, table):
    write_labels(table, [0, 1, 3, 4])
    session = session_for(pile, table)
    before = view(session, "next", shown=[8], count=6)
    session.ledger.mark({"02.png": Mark(("owl",))}, "owl")
    after = view(session, "next", shown=[8], count=6)
    assert before["tiles"][0]["guess"] != ["owl"] == after["tiles"][0]["guess"]
    owls = [sum(kind_of(t["row"]) == "owl" for t in each["coming"]) for each in (before, after)]
    assert owls[0] > owls[1]


def test_the_fair_test_shows_no_guess_and_teaches_nothing(pile, table):
    write_labels(table, range(6))
    session = session_for(pile, table)
    sample, layer = view(session, "test")["coming"], session.layer(session.ledger.current())
    assert not any(tile["guess"] or tile["others"] or tile["chances"] for tile in sample)
    taken = [tile["row"] for tile in sample if tile["row"] != NEAR_COPY][:8]
    labels = [kind_of(row + (n < 2)) for n, row in enumerate(taken)]
    session.ledger.mark({name_of(r): Mark((n,), True) for r, n in zip(taken, labels, strict=True)})
    again = session_for(pile, table)
    assert again.layer(marks := again.ledger.current()).weight.equal(layer.weight)
    assert again.check(marks).accuracy.value == 75
    assert again.estimate(marks)["is_test"]
    assert rows(again, "test") == [tile["row"] for tile in sample if tile["row"] not in taken]


def test_a_class_has_its_labels_and_guesses_with_the_most_doubtful_first(pile, table):
    write_labels(table, range(12), wrong=[3])
    session = session_for(pile, table)
    found = view(session, "class", "dog")["coming"]
    assert {tile["row"] for tile in found} == {3, *range(1, COUNT, 3)}
    chances = [dict(tile["chances"])["dog"] for tile in found]
    assert chances == sorted(chances)
    assert rows(session, "labeled", "dog")[0] == 3
    assert sorted(rows(session, "labeled", "dog")) == [1, 3, 4, 7, 10]


def test_a_label_looks_wrong_until_it_is_looked_at(pile, table):
    write_labels(table, range(30), wrong=[3])
    session = session_for(pile, table)
    (tile,) = view(session, "wrong")["coming"]
    assert (tile["row"], tile["label"], tile["guess"]) == (3, ("dog",), ["cat"])
    session.ledger.mark({"03.png": Mark(("dog",), skipped=True)})
    assert not rows(session_for(pile, table), "wrong")


def test_with_several_labels_the_guess_mends_what_looks_wrong(pile, table):
    cells = {"cat": "cat|pet", "dog": "dog|pet", "owl": "[]"}
    lines = [f"{name_of(row)},{'cat' if row == 3 else cells[kind_of(row)]}" for row in range(54)]
    table.write_text("\n".join(["file,class", *lines]))
    session = session_for(pile, table, multi_label=True)
    (tile,) = view(session, "wrong")["coming"]
    assert (tile["row"], sorted(tile["guess"])) == (3, ["cat", "pet"])
    guesses = [sorted(tile["guess"]) for tile in view(session, "next", shown=[54, 56])["tiles"]]
    assert guesses == [["cat", "pet"], []]


def test_similar_images_are_the_nearest_by_cosine(pile, table):
    nearest = NearestNeighbors(metric="cosine").fit(features()).kneighbors(features()[7:8], 9)[1]
    session = session_for(pile, table)
    assert rows(session, "similar", 7, count=9) == nearest[0].tolist()
    assert rows(session, "similar", COPY, count=2) == [COPY, 0]


def test_duplicates_whose_labels_disagree_come_first(pile, table):
    write_labels(table, [1, NEAR_COPY], wrong=[1])
    session = session_for(pile, table)
    while view(session, "duplicates")["searching"]:
        time.sleep(0.01)
    assert rows(session, "duplicates") == [1, NEAR_COPY, 0, COPY]


def test_copies_are_those_of_check_and_no_pair_is_compared_twice(pile, table, monkeypatch):
    embedded, chosen, compared = session_for(pile, table).pile, [*range(20), NEAR_COPY], []
    labels = Labels.named(map(kind_of, chosen))
    expected = near_copies.near_copies([embedded.images.subset(chosen)], labels, features()[chosen])
    match, copies = near_copies.match, Copies(embedded)
    copies.among(chosen[:-1], labels.strata[:-1])
    monkeypatch.setattr(near_copies, "match", lambda p, side: compared.extend(p) or match(p, side))
    assert copies.among(chosen, labels.strata).tolist() == expected.tolist() == [*range(20), 1]
    assert len(compared) < 20
