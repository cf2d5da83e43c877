import pytest

from dnc_ext import load_images
from dnc_ext.errors import DncWarning
from tests.pictures import save


def test_a_warning_names_the_users_own_line(tmp_path):
    save(tmp_path / "1.png")
    (tmp_path / "notes").symlink_to("gone")
    with pytest.warns(DncWarning, match="a broken link") as caught:
        load_images(tmp_path)
    assert [each.filename for each in caught] == [__file__]
