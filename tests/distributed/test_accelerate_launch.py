"""`scripts/train.py` under `accelerate launch` on two ranks."""

import os
import subprocess
import sys
from pathlib import Path

from tests.helpers.run_factory import build_overrides, read_all_files, read_jsonl

ROOT = Path(__file__).parents[2]


def test_accelerate_launch_with_offline_wandb_leaks_no_secret(tiny_model, tmp_path, unused_port):
    secrets = ["trainer.hub_token=hf_DUMMYSECRET", "trainer.vllm_server_base_url=http://me:DUMMYSECRET@127.0.0.1:1"]
    arguments = ["quickstart", *build_overrides(tiny_model, tmp_path / "run", "trainer.report_to=wandb", *secrets)]
    launch = [sys.executable, "-m", "accelerate.commands.launch", "--multi_gpu", "--num_processes=2"]
    launch += ["--main_process_ip=127.0.0.1", f"--main_process_port={unused_port}", ROOT / "scripts/train.py"]
    environment = os.environ | {"WANDB_MODE": "offline", "WANDB_DIR": str(tmp_path), "CUDA_VISIBLE_DEVICES": ""}
    result = subprocess.run([*launch, *arguments], env=environment, capture_output=True, timeout=300)
    assert result.returncode == 0, result.stderr.decode()
    assert result.stdout.count(b"Report:") == 1
    assert len(read_jsonl(tmp_path / "run/rollouts/step-000001.jsonl")) == 16
    (wandb_path,) = tmp_path.glob("wandb/offline-run-*/*.wandb")
    assert b"advantage_share" in wandb_path.read_bytes()
    assert not [path for path, data in read_all_files(tmp_path).items() if b"DUMMYSECRET" in data]
    assert (tmp_path / "run/train.log").read_text().count("Step 1/2") == 1
    assert b"DUMMYSECRET" not in result.stdout + result.stderr
