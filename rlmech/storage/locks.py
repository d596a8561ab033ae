"""Exclusive locks on output directories and output files. The operating system releases them if a process dies."""

import glob
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from rlmech.errors import UserError
from rlmech.storage.atomic import LOCK_NAME, finish_replacement, remove_temporary_files


@contextmanager
def lock_directory(directory: Path) -> Iterator[None]:
    """Create and lock `directory`, and recover it from a writer that was killed."""
    with _acquire_lock(directory / LOCK_NAME, directory):
        finish_replacement(directory)
        remove_temporary_files(directory)
        yield


@contextmanager
def lock_output_file(path: Path) -> Iterator[None]:
    """Lock the output file `path`, and delete the temporary files that a killed writer of it left."""
    lock_path = path.with_name(f".{path.name}.lock")
    with _acquire_lock(lock_path, path):
        for temporary_path in path.parent.glob(f".{glob.escape(path.name)}.[0-9]*.tmp"):
            temporary_path.unlink()
        try:
            yield
        finally:
            lock_path.unlink(missing_ok=True)


@contextmanager
def _acquire_lock(lock_path: Path, protected_path: Path) -> Iterator[None]:
    try:
        lock = FileLock(lock_path).acquire(blocking=False)
    except Timeout:
        raise UserError(
            f"Another process is writing to {protected_path}. Wait for it, or choose another output path."
        ) from None
    with lock:
        yield
