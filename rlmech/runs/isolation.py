"""Runs a function in a child process of each rank, so that all its memory is released when it returns.

Colocated vLLM calls `gc.freeze()`, which keeps the trainer alive, and its finalizer destroys the process group. So
training with it happens in children that form their own process group, and the parents evaluate afterwards.
"""

import os
import signal
import socket
import subprocess
import sys
import threading
import traceback
from collections.abc import Callable
from contextlib import ExitStack
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from typing import Any

from rlmech.distributed.context import DistributedContext, run_and_exit
from rlmech.errors import UserError
from rlmech.utils.secrets import mask_secrets


def run_in_child_process[T](function: Callable[..., T], *arguments: Any, context: DistributedContext) -> T:
    """Return `function(*arguments)`, which must be picklable. Call it on every rank of `context`."""
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))}
    if context.world_size > 1:
        environment |= {"MASTER_PORT": str(context.run_on_main_rank(_find_free_port))}
        environment.pop("TORCHELASTIC_USE_AGENT_STORE", None)  # the children's rank 0 hosts their store
    connection, child_connection = Pipe()
    command = [sys.executable, "-m", __name__, str(child_connection.fileno())]
    # In its own session the child receives each signal once, from its parent.
    options: dict[str, Any] = {"env": environment, "pass_fds": [child_connection.fileno()], "start_new_session": True}
    with subprocess.Popen(command, **options) as child, connection, ExitStack() as handlers:
        child_connection.close()
        if threading.current_thread() is threading.main_thread():
            for signal_number in (signal.SIGTERM, signal.SIGINT):
                previous_handler = signal.signal(signal_number, lambda number, _: child.send_signal(number))
                handlers.callback(signal.signal, signal_number, previous_handler or signal.SIG_DFL)
        try:
            connection.send((function, arguments))
            result, error = connection.recv()
        except EOFError, ConnectionError:
            exit_code = child.wait()
            raise SystemExit(exit_code if exit_code >= 0 else 128 - exit_code) from None
        if error is not None:
            raise error
        child.wait()
    return result


def _find_free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def _handle_parent_request(connection: Connection) -> None:
    function, arguments = connection.recv()
    threading.Thread(target=_exit_with_parent, args=(connection,), daemon=True).start()
    try:
        connection.send((function(*arguments), None))
    except (UserError, OSError) as error:
        connection.send((None, UserError(mask_secrets(str(error)))))
    except Exception:
        connection.send((None, RuntimeError(f"The child process failed:\n{mask_secrets(traceback.format_exc())}")))


def _exit_with_parent(connection: Connection) -> None:
    """Kill the child's session, with vLLM's workers, once the parent has closed the connection or died."""
    connection.poll(None)
    os.killpg(0, signal.SIGKILL)


if __name__ == "__main__":
    run_and_exit(lambda: _handle_parent_request(Connection(int(sys.argv[1]))))
