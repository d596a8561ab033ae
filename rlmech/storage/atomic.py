"""Atomic replacement of one file, or of several entries of a directory together."""

import json
import os
import re
import shutil
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

from filelock import FileLock

UTF8: dict[str, Any] = {"encoding": "utf-8", "errors": "backslashreplace"}  # a lone surrogate becomes its JSON escape
STAGING_NAME = ".staging.tmp"
COMMITTED_NAME = ".committed"
LOCK_NAME = ".lock"
_DELETIONS_NAME = ".deletions"
_TRASH_NAME = ".trash"
_TEMPORARY_NAME = re.compile(r"\.(?P<destination>.+)\.\d+\.tmp")


@contextmanager
def write_atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary path that replaces `path` if the block raises no exception."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = path.with_name(f".{path.name}.{os.getpid()}.tmp")
    try:
        yield temporary_path
        sync_path(temporary_path)
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    """Replace `path` atomically with `text` in UTF-8."""
    with write_atomically(path) as temporary_path:
        temporary_path.write_text(text, **UTF8)


def write_json(path: Path, value: Any) -> None:
    """Replace `path` atomically with `value` as indented JSON."""
    write_text(path, json.dumps(value, indent=2, ensure_ascii=False) + "\n")


def sync_path(path: Path) -> None:
    """Flush a file or a directory entry to the disk, so that it survives a power failure."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextmanager
def replace_entries(directory: Path, obsolete_names: Collection[str] = ()) -> Iterator[Path]:
    """Yield a staging directory whose files and subdirectories replace those of `directory` as one transaction.

    Renaming the staging directory is the commit point. A failure before it changes nothing, and after a crash beyond
    it `finish_replacement` moves the remaining entries.

    Args:
        directory: The destination. Its other entries are left unchanged.
        obsolete_names: Entries of `directory` to delete in the same transaction, unless the block writes them.
    """
    finish_replacement(directory)
    staging_directory = directory / STAGING_NAME
    shutil.rmtree(staging_directory, ignore_errors=True)
    staging_directory.mkdir(parents=True)
    try:
        yield staging_directory
        (staging_directory / _DELETIONS_NAME).mkdir()
        for name in obsolete_names:
            if not (staging_directory / name).exists():
                (staging_directory / _DELETIONS_NAME / name).touch()
        for path in staging_directory.rglob("*"):
            sync_path(path)
        staging_directory.rename(directory / COMMITTED_NAME)
    finally:
        shutil.rmtree(staging_directory, ignore_errors=True)
    finish_replacement(directory)


def finish_replacement(directory: Path) -> None:
    """Apply a committed `replace_entries` transaction of `directory`, if it has one. Call it before reading."""
    committed_directory = directory / COMMITTED_NAME
    if not committed_directory.is_dir():
        return
    lock_path = directory / f"{COMMITTED_NAME}{LOCK_NAME}"
    with FileLock(lock_path):
        try:
            if committed_directory.is_dir():  # another process may have applied it while this one waited
                _apply_transaction(committed_directory, directory)
        finally:
            lock_path.unlink(missing_ok=True)


def _apply_transaction(committed_directory: Path, directory: Path) -> None:
    trash_directory = committed_directory / _TRASH_NAME
    trash_directory.mkdir(exist_ok=True)
    for deletion in (committed_directory / _DELETIONS_NAME).glob("*"):
        if (directory / deletion.name).exists():
            (directory / deletion.name).rename(trash_directory / deletion.name)
    for entry in list(committed_directory.glob("[!.]*")):
        if (directory / entry.name).is_dir():
            (directory / entry.name).rename(trash_directory / entry.name)
        entry.replace(directory / entry.name)
    shutil.rmtree(committed_directory, ignore_errors=True)


def remove_temporary_files(directory: Path) -> None:
    """Delete the temporary files of killed writers under `directory`. The caller must hold the lock that covers it.

    A subdirectory or an output file with a lock of its own is skipped, because its writer may be running.
    """
    for parent, directory_names, file_names in directory.walk():
        locked_names = tuple(name[1:-5] for name in file_names if fnmatch(name, ".?*.lock"))
        if STAGING_NAME in directory_names:
            shutil.rmtree(parent / STAGING_NAME)
        for name in file_names:
            if (match := _TEMPORARY_NAME.fullmatch(name)) and match["destination"] not in locked_names:
                (parent / name).unlink(missing_ok=True)
        directory_names[:] = [
            name
            for name in directory_names
            if not (parent / name / LOCK_NAME).exists() and name.removesuffix(".cache") not in locked_names
        ]
