"""The tables of docs/reference.md follow the declared settings."""

import runpy
from pathlib import Path

DOCS = Path(__file__).parents[1] / "docs"


def test_the_reference_has_the_current_table_of_each_class():
    generator = runpy.run_path(str(DOCS / "generate_reference.py"))
    page = (DOCS / "reference.md").read_text(encoding="utf-8")
    assert [match[2] for match in generator["GENERATED"].finditer(page)] == list(generator["CLASSES"])
    assert page == generator["with_tables"](page), "run `python docs/generate_reference.py`"
