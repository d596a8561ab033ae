"""Fixtures that every tier can use, and the marker of each test's tier."""

import os
import socket
import tempfile
from pathlib import Path

import pytest

TESTS_DIRECTORY = Path(__file__).parent
TIERS = ("unit", "integration", "distributed", "gpu")

collect_ignore = ["helpers"]  # importing forkserver_preload.py changes the process
pytest_plugins = [
    f"tests.helpers.{name}" for name in ("browser", "grader_fixture", "labeled_rows", "mock_server", "rlfr_fixtures")
]
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"  # stock TRL, which tests compare against, reports its use


def pytest_configure(config):
    """Give the test run a temporary parity cache. xdist's workers and the tests' subprocesses inherit the variable."""
    if not hasattr(config, "workerinput"):
        cache_directory = tempfile.TemporaryDirectory(prefix="rlmech-cache-", ignore_cleanup_errors=True)
        config.add_cleanup(cache_directory.cleanup)
        os.environ["RLMECH_CACHE_DIR"] = cache_directory.name


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Mark each test with the tier whose directory it is in. The package's doctests are unit tests."""
    for item in items:
        tier = next((tier for tier in TIERS if item.path.is_relative_to(TESTS_DIRECTORY / tier)), "unit")
        item.add_marker(tier)


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    from tests.helpers.tiny_models import save_model

    return save_model(tmp_path_factory.mktemp("tiny-llama"))


@pytest.fixture(scope="session")
def shared_data():
    if "RLMECH_TEST_DATA" not in os.environ:
        pytest.skip("RLMECH_TEST_DATA does not name a directory of public data")
    return Path(os.environ["RLMECH_TEST_DATA"])


@pytest.fixture
def unused_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]
