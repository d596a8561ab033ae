import pytest

from rlmech.distributed.context import DistributedContext
from rlmech.errors import UserError
from tests.helpers.launcher import launch_ranks


def run_main_rank_sections():
    context = DistributedContext.from_launcher()

    def raise_error(error):
        raise error

    actions = {
        "nested_context": lambda: DistributedContext.from_launcher().run_on_main_rank(DistributedContext.from_launcher),
        "nested_collective": lambda: context.run_on_main_rank(int),
        "user_error": lambda: raise_error(UserError("bad input")),
        "interrupt": lambda: raise_error(KeyboardInterrupt()),
        "exit": lambda: raise_error(SystemExit(3)),
        "unpicklable_result": lambda: (number for number in ()),
    }
    results = {"shard": context.shard_by_rank([0, 1, 2])}
    for name, action in actions.items():
        try:
            results[name] = context.run_on_main_rank(action)
        except BaseException as error:
            results[name] = type(error)
    return results


@pytest.fixture(scope="module")
def rank_results():
    return launch_ranks("ddp", run_main_rank_sections)


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("shard", [[0, 2], [1]]),
        ("nested_context", [DistributedContext(), DistributedContext()]),
        ("nested_collective", [RuntimeError, RuntimeError]),
        ("user_error", [UserError, UserError]),
        ("interrupt", [KeyboardInterrupt, RuntimeError]),
        ("exit", [SystemExit, RuntimeError]),
        ("unpicklable_result", [TypeError, RuntimeError]),
    ],
)
def test_context_returns_or_raises_on_every_rank(rank_results, name, expected):
    assert [results[name] for results in rank_results] == expected
