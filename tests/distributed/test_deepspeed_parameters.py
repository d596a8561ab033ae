"""The contract of `compat.deepspeed_parameters`, on parameters that DeepSpeed itself has partitioned."""

import torch

from rlmech.compat.deepspeed_parameters import get_full_numel, get_full_shape, get_partition, is_sharded
from rlmech.distributed.context import DistributedContext
from rlmech.distributed.zero3_parameters import create_frozen_copy, gather_parameter
from tests.helpers.launcher import launch_ranks

WEIGHT = torch.arange(15.0).view(3, 5)


def inspect_sharded_weights():
    import deepspeed

    DistributedContext.from_launcher()
    layer = torch.nn.Linear(5, 3, bias=False)
    layer.weight.data.copy_(WEIGHT)
    deepspeed.zero.Init(module=layer, dtype=torch.float32)
    frozen_layer = create_frozen_copy(layer, torch.device("cpu"), shard=True)
    return [
        (
            is_sharded(weight),
            get_full_numel(weight),
            tuple(get_full_shape(weight)),
            len(get_partition(weight)),
            gather_parameter(weight).tolist(),
        )
        for weight in (layer.weight, frozen_layer.weight)
    ]


def test_sharded_parameter_and_its_copy_expose_their_partitions():
    expected = (True, 15, (3, 5), 8, WEIGHT.tolist())
    assert launch_ranks("ddp", inspect_sharded_weights) == [[expected, expected]] * 2
