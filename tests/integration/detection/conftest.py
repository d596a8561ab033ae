import pytest


@pytest.fixture(autouse=True)
def _use_few_resamples(few_resamples):
    """Apply `few_resamples` to every test in this directory."""
