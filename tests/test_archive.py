import pytest
import torch

from dnc_ext import archive
from dnc_ext.errors import InputError

TENSORS = {
    "a/strided": torch.arange(1.0, 7).view(2, 3).T,
    "a/empty": torch.ones(0, 2),
    "half": torch.ones(3, dtype=torch.bfloat16),
    "count": torch.tensor(7),
}
PART = archive.Part("thing", {"format": 1, "mean": 0.485}, TENSORS)


def read(path, kind="thing"):
    with archive.reading(path, kind, 1) as part:
        return part


def test_parts_share_a_file(tmp_path):
    archive.write(tmp_path / "f", PART, archive.Part("b", {"format": 1}, {"b/x": torch.ones(1)}))
    torch.testing.assert_close(read(tmp_path / "f").section("a/")["strided"], TENSORS["a/strided"])
    assert list(read(tmp_path / "f", "b").section("b/")) == ["x"]
    manifest, shapes = archive.peek(tmp_path / "f", "thing")
    assert (manifest["mean"], shapes["a/strided"]) == (0.485, [3, 2])
    assert archive.peek(tmp_path / "f", "other") is archive.peek(tmp_path / "no", "thing") is None


def test_no_changed_byte_changes_what_is_read(tmp_path):
    archive.write(path := tmp_path / "f", PART)
    content, refused = path.read_bytes(), 0
    for position in range(len(content)):
        path.write_bytes(
            content[:position] + bytes([content[position] ^ 1]) + content[position + 1 :]
        )
        try:
            part = read(path)
        except InputError:
            refused += 1
        else:
            assert part.manifest["mean"] == 0.485
            torch.testing.assert_close(part.tensors, TENSORS, atol=0, rtol=0)
    assert refused > 0.9 * len(content)


def test_a_file_whose_end_is_zeros_is_refused(tmp_path):
    archive.write(path := tmp_path / "f", PART)
    path.write_bytes(path.read_bytes()[:-20] + bytes(20))
    with pytest.raises(InputError, match="does not match its checksum"):
        read(path)
