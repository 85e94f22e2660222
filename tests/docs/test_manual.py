"""The manual stays short, and its figures are those of the results files."""

import re

from benchmarks import tables

MAX_WORDS = 24_000


def manual():
    return "\n".join(page.read_text(encoding="utf-8") for page in tables.pages())


def test_the_manual_is_within_its_word_limit():
    assert len(manual().split()) <= MAX_WORDS


def test_the_tables_are_up_to_date():
    names = [path.name for path in tables.outdated()]
    assert not names, "Run: make tables"


def test_each_table_is_on_one_page():
    assert sorted(re.findall(r"<!-- table: (\S+) -->", manual())) == sorted(tables.TABLES)
