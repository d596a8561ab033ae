"""Tests of the CLI that need a subprocess."""

import subprocess
import sys


def test_help_does_not_import_torch():
    command = [sys.executable, "-X", "importtime", "-m", "rlmech", "--help"]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    imported_modules = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "Usage: rlmech" in result.stdout
    assert "typer" in imported_modules
    assert not imported_modules & {"torch", "transformers", "numpy", "omegaconf"}
