"""Validation of output paths, and resolution of stored paths after a move."""

from collections.abc import Iterator
from pathlib import Path

from rlmech.errors import UserError
from rlmech.storage.manifest import ArtifactKind, identify_directory


def validate_output_file(output_path: Path, input_path: Path) -> None:
    """Reject an `output_path` that is a directory, that is or lies in the input, or that is a file of an artifact."""
    validate_input_not_overwritten(output_path, input_path)
    resolved_path = output_path.parent.resolve() / output_path.name
    for directory in resolved_path.parents[:3]:
        kind = identify_directory(directory)
        if kind and kind.owns_file(resolved_path.relative_to(directory)):
            raise UserError(f"{output_path} belongs to the {kind.name} in {directory}. Choose another output file.")


def validate_input_not_overwritten(output_path: Path, input_path: Path) -> None:
    """Reject an `output_path` that is a directory, or whose replacement would change `input_path`."""
    if output_path.is_dir():
        raise UserError(
            f"{output_path} is a directory. Choose an output file, such as {output_path / 'results.jsonl'}."
        )
    if input_path.is_dir() and input_path.resolve() in output_path.resolve().parents:
        raise UserError(
            f"{output_path} is inside the input, which is never changed. Choose an output path outside {input_path}."
        )
    if output_path.exists() and input_path.exists() and output_path.samefile(input_path):
        raise UserError(f"{output_path} is the input, which is never changed. Choose another output file.")


def validate_output_directory(directory: Path, kind: ArtifactKind) -> None:
    """Reject a `directory` that is a file, or that holds an artifact of another `kind`."""
    if directory.is_file():
        raise UserError(f"{directory} is a file. Choose an output directory.")
    existing_kind = identify_directory(directory)
    if existing_kind not in (None, kind):
        raise UserError(
            f"{directory} holds another command's results ({existing_kind.name}). Choose another output directory."
        )


def find_moved_paths(stored_path: str, artifact_directory: Path) -> Iterator[Path]:
    """Yield the existing candidates for the absolute `stored_path` after a move, longest common suffix first.

    A project or a run directory moves as a unit, so the end of the path is unchanged and now lies under an ancestor of
    `artifact_directory`, which stored it. Callers verify each candidate by its hash.
    """
    path = Path(stored_path)
    directory = artifact_directory.resolve()
    if not path.is_absolute():
        return
    for first_index in range(1, len(path.parts)):
        for ancestor in (directory, *directory.parents):
            if (candidate := ancestor.joinpath(*path.parts[first_index:])).exists():
                yield candidate


def resolve_stored_path(stored_path: str, artifact_directory: Path) -> str:
    """Return the current location of `stored_path`. A hub id, or a path that exists or is not found, is unchanged."""
    if Path(stored_path).exists():
        return stored_path
    return str(next(find_moved_paths(stored_path, artifact_directory), stored_path))
