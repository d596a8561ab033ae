"""Check that a refactoring changes no result: python scripts/check_unchanged.py RECORD.json

It runs training, evaluation, RLFR and detection on tiny models with fixed seeds, and hashes their metrics, rollouts and
weights. If RECORD.json does not exist it is written; otherwise the hashes must equal it. Hashes depend on the CPU and
on library versions, so record them on the same machine before the change.
"""

import hashlib
import json
import os
import re
import shlex
import shutil
import sys
import tarfile
from contextlib import chdir
from pathlib import Path
from tempfile import TemporaryDirectory

from typer.testing import CliRunner

from rlmech.cli import app

ARCHIVE = Path(__file__).resolve().parents[1] / "tests/fixtures/format_1/project.tar.xz"
STORED_RESULTS = ["runs", "evals", "probe", "detector", "risks.jsonl.cache"]
COMMANDS = [
    "detect fit labeled.jsonl --model model --method probe --force --out probe",
    "detect fit labeled.jsonl --model model --force --out detector",
    "detect run labeled.jsonl --detector detector --out risks.jsonl",
    "score labeled.jsonl --model model --probe probe --out scored.jsonl",
    "prune labeled.jsonl --detector detector --verify 2 --out pruned",
    "train lora.yaml rewards.entropy.type=attention_entropy",
    "train full.yaml trainer.sync_ref_model=true trainer.ref_model_sync_steps=1 trainer.num_iterations=2",
    "train lora.yaml trainer.max_steps=3 rewards.entropy.type=attention_entropy",
    "eval runs/lora --benchmark custom --data problems.jsonl --samples 2 --max-tokens 6 --out evals/lora",
    "rlfr run rlfr.yaml",
]
RESULT_PATTERNS = ["*.jsonl", "*.safetensors", "summary.json"]
UNSTABLE_VALUES = re.compile(rb'"(step_time|rlmech)": [^,}\n]+')  # a duration and the package's version


def hash_results(project_directory: Path) -> dict[str, str]:
    """Return a hash of each result file, without its absolute paths and durations."""
    hashes = {}
    for path in sorted(path for pattern in RESULT_PATTERNS for path in project_directory.rglob(pattern)):
        name = str(path.relative_to(project_directory))
        if "cache/" not in name:
            content = UNSTABLE_VALUES.sub(b"", path.read_bytes().replace(os.fsencode(project_directory), b""))
            hashes[name] = hashlib.sha256(content).hexdigest()
    return hashes


def run_commands() -> dict[str, str]:
    """Run `COMMANDS` on the inputs of the format-1 fixture, and return the hashes of their results."""
    with TemporaryDirectory() as directory, tarfile.open(ARCHIVE) as archive:
        archive.extractall(directory, filter="data")
        project_directory = Path(directory, "project").resolve()
        for name in STORED_RESULTS:
            shutil.rmtree(project_directory / name)
        with chdir(project_directory):
            for command in COMMANDS:
                result = CliRunner().invoke(app, shlex.split(command), catch_exceptions=False)
                if result.exit_code:
                    sys.exit(f"`rlmech {command}` failed:\n{result.output}")
        return hash_results(project_directory)


def main() -> None:
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    record_path, actual = Path(sys.argv[1]).resolve(), run_commands()
    if not record_path.exists():
        record_path.write_text(json.dumps(actual, indent=2))
        print(f"Recorded {len(actual)} files in {record_path}.")
        return
    expected = json.loads(record_path.read_text())
    if changed := sorted(name for name in expected | actual if expected.get(name) != actual.get(name)):
        sys.exit("These files differ:\n" + "\n".join(changed))
    print(f"All {len(actual)} files are identical.")


if __name__ == "__main__":
    main()
