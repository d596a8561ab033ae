"""The worker process: `python -m rlmech.grading.equivalence.worker FILE_DESCRIPTOR`.

It imports math-verify once and runs the comparisons in a forked child. A child that times out is therefore replaced in
milliseconds, and the worker always detects that its client has disconnected.
"""

import logging
import multiprocessing
import os
import resource
import signal
import sys
import warnings
from contextlib import suppress
from multiprocessing.connection import Connection, wait

from rlmech.compat.sympy_parser import disable_code_execution
from rlmech.grading.equivalence.symbolic import are_symbolically_equivalent
from rlmech.grading.equivalence.worker_client import Comparison, ComparisonResult

_MEMORY_LIMIT = 2 << 30  # bytes
_MAX_ERROR_LENGTH = 200  # characters
# The LaTeX parser builds its tables on the first use of each construct, and children inherit those built here.
# The results are checked too, so that an incompatible math-verify stops the worker at startup.
_SELF_TEST_CASES = {
    Comparison(r"\frac{\sqrt{2}}{2}", r"2^{-1} \pi"): False,
    Comparison("(x+1)^2", "x^2 + 2x + 1"): True,
    Comparison("(1, 2)", "1 < x < 2"): True,
    Comparison(r"\sqrt{2}", r"\sqrt{2} + 10^{-30}"): False,
}


def serve_requests(client: Connection) -> None:
    """Send `client` None when ready, or the self-test's error message. Then serve its requests.

    A request is a `Comparison` and a timeout in seconds. The reply is a `ComparisonResult`.
    """
    for comparison, expected in _SELF_TEST_CASES.items():
        result = run_comparison(comparison)
        if result.is_equivalent != expected:
            actual = result.error or result.is_equivalent
            client.send(f"comparing {comparison.gold} with {comparison.answer} gave {actual}")
            return
    client.send(None)
    while True:
        parent_connection, child_connection = multiprocessing.Pipe()
        child_pid = os.fork()
        if child_pid == 0:
            client.close()
            parent_connection.close()
            _run_child_loop(child_connection)
        child_connection.close()
        try:
            failed_result = _forward_requests(client, parent_connection)
        finally:
            os.kill(child_pid, signal.SIGKILL)
            os.waitpid(child_pid, 0)
            parent_connection.close()
        client.send(failed_result)


def run_comparison(comparison: Comparison) -> ComparisonResult:
    """Run `comparison` in this process. An exception is converted to the result's `error`, to be sent to the client."""
    try:
        return ComparisonResult(is_equivalent=are_symbolically_equivalent(*comparison))
    except Exception as error:
        return ComparisonResult(error=f"{type(error).__name__}: {error}"[:_MAX_ERROR_LENGTH].removesuffix(": "))


def _forward_requests(client: Connection, child: Connection) -> ComparisonResult:
    """Forward requests from `client` until `child` times out or exits, and return the result of that request."""
    while True:
        comparison, timeout = client.recv()
        try:
            child.send(comparison)
            if child not in wait([child, client], timeout):  # `client` becomes readable only if it disconnects
                return ComparisonResult(timed_out=True)
            result = child.recv()
        except EOFError, OSError:
            return ComparisonResult(error="the comparison process exited")
        client.send(result)


def _run_child_loop(parent: Connection) -> None:
    try:
        with suppress(ValueError, OSError):  # macOS does not support this limit
            resource.setrlimit(resource.RLIMIT_AS, (_MEMORY_LIMIT, _MEMORY_LIMIT))
        while True:
            parent.send(run_comparison(parent.recv()))
    finally:
        os._exit(0)


if __name__ == "__main__":
    logging.disable()
    warnings.simplefilter("ignore")
    disable_code_execution()
    with suppress(EOFError, OSError):
        serve_requests(Connection(int(sys.argv[1])))
