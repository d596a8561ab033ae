"""Emulates a CUDA graph on a CPU."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

aten = torch.ops.aten
HOST_SYNC_OPERATORS = {aten.item, aten.is_nonzero, aten._local_scalar_dense, aten.nonzero, aten.lift_fresh}


class EmulatedGraph(TorchDispatchMode):
    """A fake `CapturedGraph`, which replays the captured operators on the same tensors and runs no other Python."""

    def __init__(self, function, static_input, pool_owner):
        super().__init__()
        self.input = static_input
        self._calls = []
        with self:
            self._output = function(static_input)

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        assert operator.overloadpacket not in HOST_SYNC_OPERATORS, f"a CUDA graph cannot capture {operator}"
        kwargs = kwargs or {}
        output = operator(*args, **kwargs)
        self._calls.append((operator, args, kwargs, output))
        return output

    def __call__(self, inputs):
        self.input.copy_(inputs)
        for operator, args, kwargs, output in self._calls:
            for captured, replayed in zip(tree_leaves(output), tree_leaves(operator(*args, **kwargs)), strict=True):
                if captured.data_ptr() != replayed.data_ptr():
                    captured.copy_(replayed)
        return self._output
