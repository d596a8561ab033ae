"""Contracts of the private APIs that `models`, `generation` and `distributed` depend on."""

import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from transformers.integrations import deepspeed as deepspeed_integration

from rlmech.compat import python_atexit
from rlmech.compat.deepspeed_parameters import suspend_deepspeed_hooks
from rlmech.compat.patching import override_attribute
from rlmech.compat.torch_dynamo import get_compiler_error_type
from rlmech.compat.torch_hooks import get_forward_hooks, list_hook_tables
from rlmech.compat.torch_onednn import compute_onednn_linear, pack_linear
from rlmech.compat.transformers_attention import get_attention_implementation, override_attention_implementation
from rlmech.compat.transformers_deepspeed import disable_zero3_init
from rlmech.compat.trl_forward import call_as_forward
from rlmech.models.hardware import can_pack_weight
from tests.helpers.tiny_models import build_model


def test_override_attribute_restores_the_value_after_an_exception():
    module = nn.Identity()
    with pytest.raises(KeyError), override_attribute(module, "training", False):
        assert not module.training
        raise KeyError
    assert module.training


def test_hook_tables_control_which_hooks_run():
    module = nn.Identity()
    calls = []
    module.register_forward_pre_hook(lambda *_: calls.append("pre"))
    module.register_forward_hook(lambda *_: calls.append("post"))
    assert [len(table) for table in list_hook_tables(module)] == [1, 1]

    get_forward_hooks(module).clear()
    module(torch.ones(1))

    assert calls == ["pre"]


def test_suspend_deepspeed_hooks_restores_the_hook_order():
    module = nn.Identity()
    calls = []

    def record_deepspeed_call(*_):
        calls.append("deepspeed")

    record_deepspeed_call.__module__ = "deepspeed.runtime.zero.parameter_offload"
    module.register_forward_hook(record_deepspeed_call)
    module.register_forward_hook(lambda *_: calls.append("user"))

    with suspend_deepspeed_hooks(module):
        module(torch.ones(1))
    module(torch.ones(1))

    assert calls == ["user", "deepspeed", "user"]


@pytest.mark.skipif(not can_pack_weight(torch.empty(0)), reason="oneDNN has no fast kernel for this CPU")
def test_onednn_linear_matches_torch():
    torch.manual_seed(0)
    inputs, weight, bias = torch.randn(3, 8), torch.randn(5, 8), torch.randn(5)

    torch.testing.assert_close(pack_linear(weight, bias)(inputs), F.linear(inputs, weight, bias))
    torch.testing.assert_close(compute_onednn_linear(inputs, weight), inputs @ weight.T)


def test_compiler_error_type_covers_backend_failures():
    from torch._dynamo.exc import BackendCompilerFailed
    from torch._inductor.exc import InductorError, TritonMissing

    for error_type in (BackendCompilerFailed, InductorError, TritonMissing):
        assert issubclass(error_type, get_compiler_error_type())


def test_override_attention_implementation_selects_the_function_that_layers_call():
    model = build_model()
    assert get_attention_implementation(model.config) == "eager"
    attention_weights = []
    model.model.layers[0].self_attn.register_forward_hook(lambda *args: attention_weights.append(args[2][1]))

    with override_attention_implementation(model.config, "sdpa"):
        model(torch.tensor([[5, 6]]))
    model(torch.tensor([[5, 6]]))

    assert [weights is None for weights in attention_weights] == [True, False]  # only eager attention returns them


def test_disable_zero3_init_hides_the_active_config():
    config = deepspeed_integration.HfDeepSpeedConfig({"zero_optimization": {"stage": 3}})
    try:
        with disable_zero3_init():
            assert not deepspeed_integration.is_deepspeed_zero3_enabled()
        assert config.is_zero3() and deepspeed_integration.is_deepspeed_zero3_enabled()
    finally:
        deepspeed_integration.unset_hf_deepspeed_config()


def test_call_as_forward_runs_the_function_between_hooks_and_restores_forward():
    module = nn.Identity()
    wrapper = nn.Sequential(module)
    wrapper.register_forward_hook(lambda _module, _args, output: output + 1)

    assert call_as_forward(wrapper, module, lambda value: 10 * value, 2) == 21
    assert "forward" not in vars(module)


def test_run_exit_handlers_calls_registered_functions():
    program = (
        f"import atexit, os, runpy; atexit.register(os._exit, 7); "
        f"runpy.run_path({python_atexit.__file__!r})['run_exit_handlers'](); os._exit(0)"
    )
    assert subprocess.run([sys.executable, "-I", "-S", "-c", program]).returncode == 7
