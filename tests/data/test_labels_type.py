import pytest

from dnc_ext.data import Labels
from dnc_ext.errors import InputError


def names(labels):
    return [
        None if labels.entries[row] is None else labels.names(row) for row in range(len(labels))
    ]


def test_an_edit_leaves_the_earlier_labels_as_they_were():
    before = Labels.named(["sea", None, "crop", None])
    after = before.assigned([1, 3], "bare").assigned([0], None)
    assert (before.classes, before.indices.tolist()) == (["crop", "sea"], [1, -1, 0, -1])
    assert (after.classes, after.labeled) == (["crop", "sea", "bare"], [1, 2, 3])
    assert names(after.take([3, 2]).used()) == [["bare"], ["crop"]]
    assert after.used().classes == ["crop", "bare"]


def test_renaming_to_a_class_merges_the_two():
    labels = Labels.named([["a", "b"], ["c"], [], None], multi_label=True)
    assert labels.renamed("a", "z").classes == ["z", "b", "c"]
    assert names(merged := labels.renamed("a", "b")) == [["b"], ["c"], [], None]
    assert (merged.matrix.int().tolist(), merged.labeled) == (
        [[1, 0], [0, 1], [0, 0], [0, 0]],
        [0, 1, 2],
    )


def test_joined_labels_share_their_classes_and_groups():
    first = Labels.named(["b", "c"], groups=["p1", ""])
    both = first.joined(Labels.named(["a", "c"], groups=[None, "p1"]))
    assert (both.classes, both.indices.tolist()) == (["b", "c", "a"], [0, 1, 2, 1])
    assert both.group_numbers.tolist() == [0, 1, 2, 0]
    assert both.take([1, 2]).groups is None


def test_several_classes_need_the_flag():
    with pytest.raises(InputError, match="--multi-label"):
        Labels.named(["a"]).assigned([0], ["a", "b"])
    with pytest.raises(InputError, match="one class for each image"):
        _ = Labels.named([["a"]], multi_label=True).indices
