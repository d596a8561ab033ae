"""Fakes of vLLM 0.35's engine and server, below TRL's own vLLM code.

They sample from the weights that they are sent, or from their base model and the adapter that a request names. As in
vLLM, a response keeps the tokens that stopped it, and comes with each sampled token's log-probability.
"""

import copy
import os
import sys
from contextlib import contextmanager
from types import SimpleNamespace
from typing import NamedTuple
from unittest.mock import MagicMock, patch

import torch
from packaging.version import Version
from peft import PeftModel
from trl.generation import vllm_generation
from trl.trainer import grpo_trainer

from rlmech.distributed.zero3_parameters import disable_zero3_init
from tests.helpers.tiny_models import build_model, build_tokenizer

VERSION = Version("0.35.0")  # the newest that TRL supports
TOKENIZER = build_tokenizer()


class LoRARequest(NamedTuple):
    lora_name: str
    lora_int_id: int
    lora_path: str


class FakeEngine:
    """The weights and the sampling loop, which the colocated engine and the server share."""

    def __init__(self, model):
        with disable_zero3_init(), torch.random.fork_rng():
            self.model = model or build_model(seed=99)  # differs from the policy until `load_weights`
        self.requests = []  # (max_tokens, temperature) of each request
        self.on_request = lambda: None
        self.adapters = {}
        self.options = {}
        self.weight_update_count = 0
        self._rng = torch.Generator().manual_seed(0)

    def load_weights(self, weights):
        sent = {name: weight.clone() for name, weight in weights}
        assert sent.keys() == dict(self.model.named_parameters()).keys()
        self.model.load_state_dict(sent, strict=False)  # a tied weight is sent once
        self.weight_update_count += 1

    def load_adapter(self, key, path):
        with disable_zero3_init(), torch.random.fork_rng():
            self.adapters[key] = PeftModel.from_pretrained(copy.deepcopy(self.model), path)

    @torch.no_grad()
    def sample_tokens(self, model, prompt, max_tokens, temperature, top_k, stop_token_ids, stop=(), **options):
        """Return the token ids, their log-probabilities, and the candidate set of each."""
        assert "stop_strings" not in options  # transformers' key, which `SamplingParams` rejects
        self.requests.append((max_tokens, temperature))
        self.on_request()
        ids, log_probs, candidates = [], [], []
        while len(ids) < max_tokens and not set(ids[-1:]) & set(stop_token_ids):
            logits = model(torch.tensor([prompt + ids])).logits[0, -1] / temperature
            logits, token_ids = logits.topk(top_k or len(logits))
            index = torch.multinomial(logits.softmax(-1), 1, generator=self._rng).item()
            ids.append(token_ids[index].item())
            log_probs.append(logits.log_softmax(-1)[index].item())
            candidates.append(token_ids.tolist())
            text = TOKENIZER.decode(ids, skip_special_tokens=options.get("skip_special_tokens", True))
            if any(string in text for string in stop):
                break
        return ids, log_probs, candidates


class FakeLLM:
    """A fake of `vllm.LLM`."""

    def __init__(self, engine, **options):
        self._engine = engine
        self._sleeping_tags = set()
        engine.options = options | {"sends_usage_statistics": os.environ.get("VLLM_NO_USAGE_STATS") != "1"}
        self.llm_engine = MagicMock()
        self.reset_prefix_cache = MagicMock()
        runner = self.llm_engine.model_executor.driver_worker.model_runner
        runner.reload_weights = lambda weights_iterator, is_checkpoint_format: engine.load_weights(weights_iterator)

    def sleep(self, level):
        self._sleeping_tags = {"weights", "kv_cache"}
        if level == 2:  # discards the weights
            for weight in self._engine.model.parameters():
                weight.data.zero_()

    def wake_up(self, tags):
        self._sleeping_tags -= set(tags)

    def generate(self, prompts, sampling_params, use_tqdm, lora_request=None):
        assert not self._sleeping_tags
        model = self._engine.model if lora_request is None else self._get_adapted_model(lora_request)
        return [self._create_output(model, prompt["prompt_token_ids"], sampling_params) for prompt in prompts]

    def _get_adapted_model(self, request):
        if request.lora_int_id not in self._engine.adapters:  # vLLM never reads a known id's files again
            self._engine.load_adapter(request.lora_int_id, request.lora_path)
        model = self._engine.adapters[request.lora_int_id]
        options = self._engine.options
        assert options["enable_lora"] and model.active_peft_config.r <= options["max_lora_rank"]
        return model

    def _create_output(self, model, prompt, sampling_params):
        ids, log_probs, candidates = self._engine.sample_tokens(model, prompt, **sampling_params)
        ranked = [{i: SimpleNamespace(rank=1, logprob=value)} for i, value in zip(ids, log_probs, strict=True)]
        completion = SimpleNamespace(
            token_ids=ids, logprobs=ranked, sampling_mask=SimpleNamespace(token_ids=candidates)
        )
        return SimpleNamespace(prompt_token_ids=prompt, outputs=[completion])


def create_server_info(**overrides):
    """Return `/server_info` of a server with LoRA enabled. A mapping in `overrides` is merged into its section."""
    model_config = {"model": "/models/base", "revision": None, "quantization": None}
    info = {
        "model_config": model_config | {"logprobs_mode": "processed_logprobs", "return_sampling_mask": True},
        "lora_config": {"max_lora_rank": 16, "max_loras": 2},
        "parallel_config": {"data_parallel_size": 1},
    }
    return info | {name: section and info[name] | section for name, section in overrides.items()}


def create_client(engine, server_info):
    """Return a mock of TRL's client for a server that runs `engine`."""

    def generate(prompts, n, generation_kwargs, return_sampling_mask, **settings):
        model = engine.model if client.model == "base" else engine.adapters[client.model]
        samples = [
            engine.sample_tokens(model, prompt, **settings | generation_kwargs) for prompt in prompts for _ in range(n)
        ]
        return {
            "prompt_ids": prompts,
            "completion_ids": [ids for ids, _, _ in samples],
            "logprobs": [[[value] for value in values] for _, values, _ in samples],
            "sampling_mask": [candidates for _, _, candidates in samples] if return_sampling_mask else None,
        }

    client = MagicMock(spec=vllm_generation.VLLMClient, model="base", base_url="", _preserved=[], generate=generate)
    client.get_server_info.return_value = server_info
    client.get_world_size.return_value = 1
    client.load_lora_adapter = engine.load_adapter
    client.unload_lora_adapter = lambda name: engine.adapters.pop(name, None)
    return client


def is_vllm_available(min_version="0"):
    return Version(min_version) <= VERSION


@contextmanager
def patch_vllm(model=None, **server_overrides):
    """Yield the engine. To train an adapter, `model` must be its base model, as vLLM would load it from disk."""
    engine = FakeEngine(model)
    client = create_client(engine, create_server_info(**server_overrides))

    def create_transfer_engine(init_info, client, source):
        return SimpleNamespace(send_weights=lambda: engine.load_weights(source()), model_update_group=None)

    with (
        patch.dict(os.environ),  # TRL sets RANK and the like for a colocated engine
        patch.object(grpo_trainer, "is_vllm_available", is_vllm_available),
        patch.multiple(
            vllm_generation,
            create=True,
            is_vllm_available=is_vllm_available,
            LLM=lambda **options: FakeLLM(engine, **options),
            VLLMClient=lambda **_: client,
            SamplingParams=dict,
            NCCLTrainerWeightTransferEngine=SimpleNamespace(trainer_init=create_transfer_engine),
            NCCLTrainerInitInfo=dict,
            HTTPVLLMWeightSyncClient=MagicMock(),
            _TrainerWeightSource=lambda iter_named_params, preserved: iter_named_params,
            get_ip=lambda: "127.0.0.1",
        ),
    ):
        # `patch.dict` would also unload every module that is first imported inside the block.
        sys.modules["vllm.lora.request"] = SimpleNamespace(LoRARequest=LoRARequest)
        try:
            yield engine
        finally:
            del sys.modules["vllm.lora.request"]
