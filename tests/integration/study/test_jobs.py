import json
import sys
import threading

import pytest

from rlmech.errors import UserError
from scripts.study.jobs import Command, Job, JobRunner, is_done


def test_concurrent_runners_run_each_job_once(tmp_path):
    script = f"import time; time.sleep(0.3); print('ran', file=open({str(tmp_path / 'notes')!r}, 'a'))"
    jobs = [Job(tmp_path / str(index), [Command("note", [], {}, [sys.executable, "-c", script])]) for index in range(5)]
    other_runner = threading.Thread(target=JobRunner(tmp_path, 2).run_jobs, args=[jobs])
    other_runner.start()
    JobRunner(tmp_path, 2).run_jobs(jobs)
    assert all(is_done(job.directory, "note") for job in jobs)
    other_runner.join()
    assert (tmp_path / "notes").read_text() == "ran\n" * 5


def test_runner_stops_after_failed_command_and_reports_log(tmp_path):
    grade = Command("grade", ["grade", str(tmp_path / "missing.jsonl"), f"--out={tmp_path / 'graded.jsonl'}"], {})
    with pytest.raises(UserError, match=r"(?s)a: grade exited with status 1.*missing\.jsonl"):
        JobRunner(tmp_path).run_jobs([Job(tmp_path / "a", [grade]), Job(tmp_path / "b", [grade])])
    assert not is_done(tmp_path / "a", "grade") and not (tmp_path / "b").exists()


def test_done_file_omits_secrets_and_absolute_paths(tmp_path):
    inputs = {"trainer": {"hub_token": "dummy-secret", "output_dir": str(tmp_path / "run")}}
    JobRunner(tmp_path).run_jobs([Job(tmp_path, [Command("nothing", [], inputs, [sys.executable, "-c", ""])])])
    recorded_inputs = (tmp_path / "nothing.done").read_text()
    assert "dummy-secret" not in recorded_inputs and json.loads(recorded_inputs)["trainer.output_dir"] == "run"
