from tests.manual import flags


def test_the_flag_tables_are_current():
    found = flags.PAGE.read_text(encoding="utf-8")
    assert found == flags.current_page(), "run python -m tests.manual.flags"
