"""The generated pages in docs/reference."""

import pytest

from scripts.generate_reference import PAGE_GENERATORS, REFERENCE_DIRECTORY


@pytest.mark.parametrize("file_name", PAGE_GENERATORS)
def test_reference_page_matches_the_source_code(file_name):
    committed_text = (REFERENCE_DIRECTORY / file_name).read_text(encoding="utf-8")
    assert committed_text == PAGE_GENERATORS[file_name](), "Run `python scripts/generate_reference.py`."


@pytest.mark.parametrize("file_name", PAGE_GENERATORS)
def test_reference_page_has_description_for_every_option(file_name):
    rows_without_description = [line for line in PAGE_GENERATORS[file_name]().splitlines() if line.endswith("|  |")]
    assert rows_without_description == []
