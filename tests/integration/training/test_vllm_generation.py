"""Weight synchronization with vLLM, rejection of unsupported configs, and the colocated engine's arguments."""

import pytest
import torch
import transformers
from peft import get_peft_model
from trl import import_utils

from rlmech.errors import UserError
from rlmech.models.base_model import LoadOptions
from rlmech.training import vllm_generation
from rlmech.training.vllm_memory import WORKSPACE_BYTES
from tests.helpers.fake_vllm import VERSION, patch_vllm
from tests.helpers.fixed_rollouts import build_lora_config, make_trainer, score_token_ids
from tests.helpers.tiny_models import build_model, save_model

SETTINGS = {"responses": None, "use_vllm": True, "max_completion_length": 4, "per_device_train_batch_size": 4}
COMMIT = "a" * 40
OTHER_COMMIT = "b" * 40


def create_trainer(model, **settings):
    return make_trainer(model, [score_token_ids], **SETTINGS | settings)


def create_hub_model(monkeypatch, tiny_model):
    """Return a model as `load_model` gives it for the hub id `team/base` at COMMIT."""
    model = transformers.AutoModelForCausalLM.from_pretrained(tiny_model)
    model.name_or_path = "team/base"
    model.rlmech_load_options = LoadOptions(COMMIT, {"revision": COMMIT})
    monkeypatch.setattr(transformers.AutoConfig, "from_pretrained", lambda *_, **__: model.config)
    return model


def test_fake_vllm_has_the_newest_version_that_trl_supports(monkeypatch, recwarn):
    for version, warning_count in [(str(VERSION), 0), (f"0.{VERSION.minor + 1}.0", 1)]:
        monkeypatch.setattr(import_utils, "_is_package_available", lambda *_, version=version, **__: (True, version))
        assert import_utils.is_vllm_available()
        assert len(recwarn) == warning_count


@pytest.mark.parametrize("mode", ["colocate", "server"])
def test_vllm_receives_a_small_adapter_update_exactly_with_a_bfloat16_base(tiny_model, mode):
    base = transformers.AutoModelForCausalLM.from_pretrained(tiny_model, dtype=torch.bfloat16)
    with patch_vllm(build_model().bfloat16()) as engine:
        trainer = create_trainer(
            base, lora=build_lora_config(), vllm_mode=mode, optim="adamw_torch", learning_rate=1e-6
        )
        trainer.train()
        trainer.generate_rollouts([{"prompt": "One?"}], max_tokens=1)
    served = dict(list(engine.adapters.values())[-1].named_parameters())
    trained = {name: weight for name, weight in trainer.model.named_parameters() if weight.requires_grad}
    assert all(weight.any() and torch.equal(served[name], weight) for name, weight in trained.items())
    assert engine.weight_update_count == 0
    layer = trainer.model.get_submodule("base_model.model.model.layers.0.self_attn.q_proj")
    merged = (layer.weight + layer.get_delta_weight("default")).bfloat16()
    assert (merged != layer.weight).float().mean() < 0.1  # merging would have lost the update


@pytest.mark.parametrize(
    ("mode", "adapter", "settings"),
    [
        ("colocate", True, {"vllm_enable_sleep_mode": True}),
        ("colocate", False, {"vllm_enable_sleep_mode": True, "top_k": 5}),
        ("server", True, {"top_k": 5}),
    ],
)
def test_vllm_log_probabilities_match_the_policy_with_sleep_mode_and_top_k(tiny_model, mode, adapter, settings):
    with patch_vllm(build_model()):
        settings = settings | {"vllm_mode": mode, "max_steps": 2, "learning_rate": 0.1}
        trainer = create_trainer(tiny_model, lora=build_lora_config() if adapter else None, **settings)
        trainer.train()
    first, second = trainer.state.log_history[:2]
    assert first["grad_norm"] > 0
    assert max(row["sampling/sampling_logp_difference/max"] for row in (first, second)) < 1e-4


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"lora_config": None}, "--enable-lora --max-lora-rank 8 --max-loras 2"),
        ({"lora_config": {"max_loras": 1}}, "--max-loras 2"),
        ({"lora_config": {"max_lora_rank": 1}}, "--max-lora-rank 8"),
        ({"parallel_config": {"data_parallel_size": 2}}, "--tensor-parallel-size"),
        ({"model_config": {"quantization": "fp8"}}, "quantized"),
        ({"model_config": {"model": "team/other"}}, f"vllm serve team/base --revision {COMMIT}"),
        ({"model_config": {"model": "team/base", "revision": OTHER_COMMIT}}, f"--revision {COMMIT}"),
    ],
)
def test_server_that_cannot_serve_the_adapter_is_rejected(tiny_model, monkeypatch, overrides, message):
    with patch_vllm(**overrides), pytest.raises(UserError, match=message):
        create_trainer(create_hub_model(monkeypatch, tiny_model), lora=build_lora_config(), vllm_mode="server")


@pytest.mark.parametrize("mode", ["colocate", "server"])
@pytest.mark.parametrize(
    ("options", "message"),
    [({"use_dora": True}, "DoRA"), ({"modules_to_save": ["norm"]}, "norm"), ({"init_lora_weights": "pissa"}, "pissa")],
)
def test_adapter_that_vllm_cannot_load_is_rejected(mode, options, message):
    with patch_vllm(), pytest.raises(UserError, match=f"{message}.*use_vllm: false") as raised:
        create_trainer(get_peft_model(build_model(), build_lora_config(**options)), vllm_mode=mode)
    assert "merged" not in str(raised.value)


def test_gemma_3_adapter_is_served_only_without_the_vision_tower(tmp_path):
    model = save_model(tmp_path, "gemma3")
    with patch_vllm(build_model("gemma3")):
        with pytest.raises(UserError, match="exclude_modules"):
            create_trainer(model, lora=build_lora_config())
        trainer = create_trainer(
            model, lora=build_lora_config(exclude_modules=".*vision_tower.*"), max_steps=2, learning_rate=0.1
        )
        trainer.train()
    assert trainer.state.log_history[1]["sampling/sampling_logp_difference/max"] < 1e-4


@pytest.mark.parametrize(("variable", "expected"), [(None, False), ("0", True)])
def test_colocated_engine_sends_usage_statistics_only_on_request(tiny_model, monkeypatch, variable, expected):
    monkeypatch.delenv("VLLM_NO_USAGE_STATS", raising=False)
    if variable:
        monkeypatch.setenv("VLLM_NO_USAGE_STATS", variable)
    with patch_vllm() as engine:
        create_trainer(tiny_model)
    assert engine.options["sends_usage_statistics"] == expected


def test_colocated_engine_uses_pinned_commit_and_raises_memory_utilization(tiny_model, monkeypatch):
    monkeypatch.setattr(vllm_generation, "_get_device_memory", lambda _: 2 * WORKSPACE_BYTES)
    with patch_vllm() as engine:
        create_trainer(create_hub_model(monkeypatch, tiny_model), lora=build_lora_config())
    assert (engine.options["revision"], engine.options["gpu_memory_utilization"]) == (COMMIT, 0.51)


def test_max_model_length_that_would_truncate_responses_is_rejected(tiny_model):
    with patch_vllm(), pytest.raises(UserError, match="`vllm_max_model_length` is 15"):
        create_trainer(tiny_model, vllm_max_model_length=15).train()
