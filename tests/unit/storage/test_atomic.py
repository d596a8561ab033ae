from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from threading import Event

import pytest

from rlmech.errors import UserError
from rlmech.storage.atomic import finish_replacement, replace_entries, write_text
from rlmech.storage.locks import lock_directory, lock_output_file

OLD_TREE = {"a": "old", "sub/b": "old", "sub/extra": "old", "obsolete": "old", "other": "unrelated"}
NEW_TREE = {"a": "new", "sub/b": "new", "other": "unrelated"}


def read_tree(directory):
    return {str(path.relative_to(directory)): path.read_text() for path in directory.rglob("*") if path.is_file()}


def write_tree(directory, contents):
    for name, text in contents.items():
        write_text(directory / name, text)


def replace_tree(directory):
    with replace_entries(directory, ["obsolete", "a"]) as staging_directory:
        write_tree(staging_directory, {"a": "new", "sub/b": "new"})


def test_replace_entries_leaves_old_or_new_tree_after_failure_at_any_rename(tmp_path, monkeypatch):
    outcomes = []
    for failing_call in range(9):
        directory = tmp_path / str(failing_call)
        write_tree(directory, OLD_TREE)
        calls = iter(range(100))

        def rename_or_fail(source, target, calls=calls, failing_call=failing_call, original=Path.replace):
            if next(calls) == failing_call:
                raise KeyboardInterrupt
            return original(source, target)

        with monkeypatch.context() as patch:
            patch.setattr(Path, "rename", rename_or_fail)
            patch.setattr(Path, "replace", rename_or_fail)
            try:
                replace_tree(directory)
            except KeyboardInterrupt:
                outcomes.append("interrupted")
        finish_replacement(directory)
        outcomes.append(read_tree(directory))

    assert outcomes == ["interrupted", OLD_TREE] * 3 + ["interrupted", NEW_TREE] * 4 + [NEW_TREE] * 2


def test_replace_entries_commits_while_readers_finish_the_transaction(tmp_path):
    writer_finished = Event()

    def poll_finish_replacement():
        while not writer_finished.wait(0.0001):
            finish_replacement(tmp_path)

    with ThreadPoolExecutor() as executor:
        readers = [executor.submit(poll_finish_replacement) for _ in range(2)]
        try:
            for version in map(str, range(20)):
                with replace_entries(tmp_path) as staging_directory:
                    write_text(staging_directory / "a", version)
                assert (tmp_path / "a").read_text() == version
        finally:
            writer_finished.set()

    assert [reader.exception() for reader in readers] == [None, None]


def test_lock_directory_rejects_a_second_writer_and_removes_temporary_files(tmp_path):
    write_tree(tmp_path, {".a.123.tmp": "", "cache/.b.4.tmp": "", ".staging.tmp/c": "", ".user.tmp": "kept"})

    with lock_directory(tmp_path), pytest.raises(UserError, match="Another process"), lock_directory(tmp_path):
        pass

    assert read_tree(tmp_path) == {".lock": "", ".user.tmp": "kept"}


def test_lock_output_file_rejects_a_second_writer_and_removes_only_its_own_temporary_files(tmp_path):
    write_tree(tmp_path, {".a[1].jsonl.123.tmp": "", ".b.jsonl.123.tmp": "in use"})
    path = tmp_path / "a[1].jsonl"

    with lock_output_file(path), pytest.raises(UserError, match="Another process"), lock_output_file(path):
        pass

    assert read_tree(tmp_path) == {".b.jsonl.123.tmp": "in use"}


def test_lock_directory_keeps_the_temporary_files_of_running_writers_inside_it(tmp_path):
    with (
        lock_directory(tmp_path / "eval"),
        replace_entries(tmp_path / "eval") as staging_directory,
        lock_output_file(tmp_path / "scores.jsonl"),
    ):
        write_text(staging_directory / "samples.jsonl", "new")
        write_tree(tmp_path, {".scores.jsonl.1.tmp": "", "scores.jsonl.cache/.a.1.tmp": "", ".user.1st.tmp": ""})
        expected = read_tree(tmp_path) | {".lock": ""}
        with lock_directory(tmp_path):
            assert read_tree(tmp_path) == expected
