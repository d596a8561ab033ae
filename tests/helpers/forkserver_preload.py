"""Preloads slow imports in the fork server, and scales DeepSpeed's buffer sizes down to tiny models."""

import gc
import os
import tempfile
from importlib import import_module

os.environ["CUDA_VISIBLE_DEVICES"] = ""

import torch
from deepspeed.runtime.zero.config import DeepSpeedZeroConfig

import rlmech.runs.run  # noqa: F401
import tests.helpers.fixed_rollouts
import tests.helpers.launcher
import tests.helpers.tiny_models
from rlmech.models.loading import load_model

torch.set_num_threads(1)
with tempfile.TemporaryDirectory() as directory:
    load_model(tests.helpers.tiny_models.save_model(directory))
import_module("deepspeed.runtime.zero.muon.muon_optimizer")  # each engine imports it, and with it torch's compiler
import_module("deepspeed.comm.torch").build_shm_op = lambda: None  # a faster all-reduce that takes a minute to compile

# By default ZeRO-3 does not shard parameters of under 100,000 elements, which here is all of them.
ZERO_SIZES = {"param_persistence_threshold": 200, "max_reuse_distance": 0, "max_live_parameters": 5000}
ZERO_SIZES |= {"prefetch_bucket_size": 2000, "reduce_bucket_size": 20_000, "allgather_bucket_size": 20_000}
for name, size in ZERO_SIZES.items():
    DeepSpeedZeroConfig.model_fields[name].default = size
DeepSpeedZeroConfig.model_rebuild(force=True)
gc.freeze()
