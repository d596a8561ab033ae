import pytest

from rlmech.grading import Grader


@pytest.fixture(scope="session")
def grader():
    with Grader() as session_grader:
        yield session_grader
