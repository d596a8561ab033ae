"""Runs the exit handlers without the rest of the interpreter's shutdown.

Reason: `os._exit` skips them, and the shutdown aborts while one of gloo's threads is running.
Remove when destroying a process group joins those threads.
"""

import atexit


def run_exit_handlers() -> None:
    """Call and unregister every function that was registered with `atexit`."""
    atexit._run_exitfuncs()
