import os

import pytest
import torch

from rlmech.backends import select_backend
from rlmech.distributed.context import DistributedContext
from rlmech.errors import UserError
from rlmech.models.backends import get_backend
from rlmech.models.packing import PackedBatch
from rlmech.utils.logging import log_to_file
from tests.helpers.launcher import launch_ranks
from tests.helpers.tiny_models import build_model

DTYPES = ("float32", "bfloat16")


def select_with_exception_on_rank_1(directory):
    context = DistributedContext.from_launcher()
    os.environ["RLMECH_CACHE_DIR"] = str(directory / f"cache-{context.rank}")  # as on two nodes

    def raise_error(*_):
        raise RuntimeError("planted")

    if context.rank == 1:
        PackedBatch.compute_attention = raise_error
    results = {}
    for dtype in DTYPES:
        model = build_model(num_hidden_layers=2).to(getattr(torch, dtype))
        model.name_or_path = dtype  # the fallback is logged once for each name
        with log_to_file(directory / f"{dtype}-{context.rank}.log"):
            results[dtype] = (select_backend(model, "auto", context), get_backend(model))
    with pytest.raises(UserError, match="on rank 1"):
        select_backend(model, "packed", context)
    return results


def test_select_backend_falls_back_on_all_ranks_after_exception_on_one(tmp_path):
    rank_results = launch_ranks("ddp", select_with_exception_on_rank_1, tmp_path)

    assert rank_results == [dict.fromkeys(DTYPES, ("transformers", "transformers"))] * 2
    for dtype in DTYPES:
        (line,) = (tmp_path / f"{dtype}-0.log").read_text().splitlines()
        assert "on rank 1, the forward pass in float32 failed: RuntimeError: planted" in line
