"""Forks test processes from a preloaded fork server, with the environment that `accelerate launch` sets."""

import multiprocessing
import os
import pickle
import socket
import tempfile
import time
from multiprocessing.connection import wait
from pathlib import Path

import torch
from accelerate.commands.launch import _validate_launch_command, launch_command_parser
from accelerate.utils import patch_environment
from accelerate.utils.launch import prepare_deepspeed_cmd_env, prepare_multi_gpu_env

from rlmech.config.composition import RECIPES_DIRECTORY
from rlmech.distributed.context import run_and_exit
from rlmech.distributed.zero3_parameters import is_sharded

ZERO_STAGES = {"ddp": None, "zero2": 2, "zero3": 3}
FORKSERVER_CONTEXT = multiprocessing.get_context("forkserver")
FORKSERVER_CONTEXT.set_forkserver_preload(["tests.helpers.forkserver_preload"])


def build_launcher_environment(layout, port):
    """Return the environment that Accelerate sets for `configs/accelerate/{layout}.yaml`."""
    options = [
        f"--config_file={RECIPES_DIRECTORY}/accelerate/{layout}.yaml",
        "--num_processes=2",
        f"--main_process_port={port}",
    ]
    args, _, _ = _validate_launch_command(launch_command_parser().parse_args([*options, "train.py"]))
    args.deepspeed_fields_from_accelerate_config = ""
    environment = prepare_deepspeed_cmd_env(args)[1] if args.use_deepspeed else prepare_multi_gpu_env(args)
    return environment | {"MASTER_ADDR": args.main_process_ip, "MASTER_PORT": str(port)}


class Job:
    """Runs `function(*arguments)` on two ranks under `layout`, or in a single process if `layout` is None."""

    def __init__(self, layout, function, *arguments):
        self._directory = tempfile.TemporaryDirectory()
        environments = [dict(os.environ)]
        if layout:
            with socket.create_server(("127.0.0.1", 0)) as server:
                port = server.getsockname()[1]
            common = build_launcher_environment(layout, port) | {"WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2"}
            environments = [common | {"RANK": rank, "LOCAL_RANK": rank} for rank in "01"]
        self._output_paths = [Path(self._directory.name, str(rank)) for rank in range(len(environments))]
        self.processes = [
            FORKSERVER_CONTEXT.Process(target=_run_rank, args=(environment, output_path, function, arguments))
            for environment, output_path in zip(environments, self._output_paths, strict=True)
        ]
        with patch_environment(pythonpath=Path(__file__).parents[2]):  # for the fork server's preload
            for process in self.processes:
                process.start()

    def wait_for_exit_codes(self, grace_seconds=10):
        """Return each rank's exit code. As a launcher does, kill the other ranks `grace_seconds` after one fails."""
        deadline = time.monotonic() + 300
        while (alive := [p for p in self.processes if p.is_alive()]) and time.monotonic() < deadline:
            wait([process.sentinel for process in alive], deadline - time.monotonic())
            if any(process.exitcode for process in self.processes):
                deadline = min(deadline, time.monotonic() + grace_seconds)
        for process in self.processes:
            process.kill()
            process.join()
        return [process.exitcode for process in self.processes]

    def wait_for_results(self):
        assert self.wait_for_exit_codes() == [0] * len(self.processes)
        return [pickle.loads(path.read_bytes()) for path in self._output_paths]


def launch_ranks(layout, function, *arguments):
    """Run `function(*arguments)` under `layout`, and return its result on each rank."""
    return Job(layout, function, *arguments).wait_for_results()


def assert_layout(trainer, stage):
    assert trainer.accelerator.num_processes == 2
    assert (trainer.deepspeed.zero_optimization_stage() if trainer.is_deepspeed_enabled else None) == stage
    assert all(is_sharded(weight) == (stage == 3) for weight in trainer.model.parameters())


def _run_rank(environment, output_path, function, arguments):
    os.environ.update(environment, OMP_NUM_THREADS="1")
    torch.set_num_threads(1)  # recreates the thread pool after the fork, before threads can race to do so
    run_and_exit(lambda: output_path.write_bytes(pickle.dumps(function(*arguments))))
