"""TRL's GRPO trainer with per-token advantages. Each override delegates to a collaborator in this package."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext
from pathlib import Path
from typing import Any

import torch
from peft import PeftModel
from torch import Tensor
from trl import GRPOConfig, GRPOTrainer
from trl.trainer.utils import add_fused_lm_head

from rlmech.backends import select_backend
from rlmech.compat.patching import override_attribute
from rlmech.compat.trl_trainer import (
    GenerationOutput,
    TurnOutput,
    disable_reference_pass,
    get_output_directory,
    override_init_arguments,
)
from rlmech.distributed.context import DistributedContext
from rlmech.generation import BaseEngine
from rlmech.models.backends import Backend
from rlmech.models.hooks import remove_duplicate_hooks
from rlmech.models.runner import ModelRunner
from rlmech.models.zero3_inference import gather_for_inference
from rlmech.rewards import Reward
from rlmech.rollout import Rollout
from rlmech.signals import Signal, SignalValues, compute_signals
from rlmech.text.steps import StepRule
from rlmech.text.stop_strings import StopStrings
from rlmech.training.arguments import MIXED_PRECISION_DTYPES, MechGRPOConfig, validate_arguments, wrap_argument_secrets
from rlmech.training.checkpointing import CheckpointManager
from rlmech.training.generation import RolloutGenerator, Row, translate_generation_kwargs
from rlmech.training.interruption import InterruptHandler
from rlmech.training.logprobs import compute_batch_logprobs, needs_trl_logprobs
from rlmech.training.loss_inputs import Batch, add_token_advantages, mask_loss_inputs, trim_token_advantages
from rlmech.training.reference import ReferenceManager
from rlmech.training.reward_functions import copy_rewards, create_trl_function
from rlmech.training.scored_batch import ScoredGenerationBatch
from rlmech.training.scoring import RolloutScorer
from rlmech.training.vllm_generation import override_vllm_generation
from rlmech.utils.process_settings import configure_process


class MechGRPOTrainer(GRPOTrainer):
    """Trains with GRPO on rewards that may score each token or step from the model's internals.

    It takes the arguments of `trl.GRPOTrainer`. `reward_funcs` may also contain `Reward` instances, and `steps` is the
    rule that splits a response into steps. `backend` is "packed", "transformers", or "auto", which selects "packed"
    if the model passes the parity check. The attribute `backend` holds the selected one.
    """

    scored_batch: ScoredGenerationBatch  # the latest generation batch
    response_prefixes: Sequence[Sequence[int]] = ((),)  # cycled over the rows; TRL's generation backends ignore them
    _generation_output: GenerationOutput
    _has_generated_turn = False  # in the current call of `_generate`
    _step_contexts: ExitStack | None = None  # closed after the running training step's backward pass

    def __init__(
        self,
        model: Any,
        reward_funcs: Any = None,
        args: GRPOConfig | None = None,
        *trainer_args: Any,
        steps: StepRule = "paragraph",
        backend: str = "auto",
        **kwargs: Any,
    ) -> None:
        configure_process()
        args = args or MechGRPOConfig()
        all_rewards = copy_rewards(reward_funcs)
        self.rewards = [reward for reward in all_rewards if isinstance(reward, Reward)]
        self.step_rule = steps
        has_adapter = isinstance(model, PeftModel) or kwargs.get("peft_config") is not None
        has_tools = bool(kwargs.get("tools") or kwargs.get("environment_factory"))
        validate_arguments(args, self.rewards, has_adapter, has_tools)
        wrap_argument_secrets(args)
        functions = [create_trl_function(reward, lambda: self.scored_batch) for reward in all_rewards]

        init_kwargs = args.model_init_kwargs
        loads_model = any(isinstance(source, str) for source in (model, *functions))
        if loads_model:
            init_kwargs = {"use_kernels": False} | (init_kwargs or {})  # for the models that TRL loads; see load_model
        generation_kwargs = translate_generation_kwargs(args)
        trl_init_kwargs = init_kwargs if loads_model else None  # TRL warns about arguments that it does not use
        with (
            override_init_arguments(args, model_init_kwargs=trl_init_kwargs, generation_kwargs=generation_kwargs),
            override_vllm_generation(init_kwargs),
        ):
            super().__init__(model, functions, args, *trainer_args, **kwargs)
        self.beta = args.beta
        self.mask_truncated_completions = False  # `mask_loss_inputs` applies it, and respects stop strings

        self.backend = self._select_backend(backend)
        self.checkpoint_manager = CheckpointManager(self)  # before the reference adds adapters to the model
        self.interrupt_handler = InterruptHandler(self)
        self.generator = RolloutGenerator(self, super()._tokenize_prompts, super()._generate_single_turn)
        self._configure_model()
        self.scorer = RolloutScorer(self, all_rewards)
        self.reference = ReferenceManager(self)
        self.ref_model = self.reference.model

    # The interface for callers and subclasses.

    @property
    def stop_strings(self) -> StopStrings:
        return self.generator.stop_strings

    def prepare_generation_inputs(self, rows: list[Row]) -> list[Row]:
        """Return the rows to generate from, given this rank's dataset `rows`.

        An override must return as many rows, with the same prompt throughout each group.
        """
        return rows

    def get_excluded_mask(self) -> Tensor:
        """Return which rows of `scored_batch` are excluded from the loss, shape (rows of all ranks,)."""
        return self.scored_batch.unscorable_mask

    def generate_rollouts(self, rows: list[Row], max_tokens: int, temperature: float | None = None) -> list[Rollout]:
        """Sample one response to each row's `prompt` from the policy. Call it on every rank, with as many rows."""
        return self.generator.generate_rollouts(rows, max_tokens, temperature)

    def create_engine(self, **options: Any) -> AbstractContextManager[BaseEngine]:
        """Return a context that yields a generation engine with `options` on the policy. Enter it on every rank."""
        return self.generator.create_engine(self.generator.get_sampling_params(), **options)

    def compute_frozen_signals(self, rollouts: list[Rollout], signals: Sequence[Signal]) -> list[SignalValues]:
        """Compute `signals` on the frozen model. Call it on every rank, with any number of `rollouts`."""
        assert self.reference.frozen_model is not None, "no reward uses the frozen model"
        with self.autocast_inference(), self.reference.frozen_model.activate() as model:
            return compute_signals(model, rollouts, signals)

    def autocast_inference(self) -> AbstractContextManager[Any]:
        """Return the autocast context for generation and signals. It is disabled on a CPU and with a float32 head."""
        is_disabled = self.accelerator.device.type == "cpu" or self.args.cast_lm_head_to_fp32
        return nullcontext() if is_disabled else self.accelerator.autocast()

    def load_latest_weights(self) -> None:
        """Load the policy's weights from the latest complete checkpoint."""
        self._load_from_checkpoint(self.checkpoint_manager.find_latest_checkpoint())

    def write_completion_marker(self, directory: Path, step: int) -> None:
        """Mark the model that was saved to `directory` at `step` as complete."""
        self.checkpoint_manager.write_completion_marker(directory, step)

    # Setup and the training loop.

    def _select_backend(self, requested: str) -> Backend:
        accelerator = self.accelerator
        context = DistributedContext(accelerator.process_index, accelerator.num_processes)
        autocast_dtype = MIXED_PRECISION_DTYPES.get(accelerator.mixed_precision)
        return select_backend(self.model, requested, context, device=accelerator.device, autocast_dtype=autocast_dtype)

    def _configure_model(self) -> None:
        if self.args.cast_lm_head_to_fp32:
            runner = ModelRunner(self.model)
            runner.use_float32_head()
            add_fused_lm_head(runner.model, self.temperature, True, outputs=("log_probs", "entropy"))
        is_multimodal = self.model.config.get_text_config() is not self.model.config
        if is_multimodal and self.args.ddp_find_unused_parameters is None:
            self.accelerator.ddp_handler.find_unused_parameters = True  # a vision tower gets no gradient from text

    def _send_telemetry(self) -> None:
        """Disable TRL's usage report."""

    def train(self, resume_from_checkpoint: str | bool | None = None, **kwargs: Any) -> Any:
        """Train as `GRPOTrainer` does. On SIGTERM or SIGINT, save the completed steps and raise `SystemExit`."""
        with self.interrupt_handler.handle_signals(lambda: self._save_checkpoint(self.model_wrapped, None)):
            return super().train(self.checkpoint_manager.resolve_checkpoint(resume_from_checkpoint), **kwargs)

    def training_step(self, *args: Any, **kwargs: Any) -> Tensor:
        self.interrupt_handler.raise_if_interrupted()
        with ExitStack() as contexts, override_attribute(self, "_step_contexts", contexts):
            return super().training_step(*args, **kwargs)

    # Generation.

    def _tokenize_prompts(self, prompts: list[Any]) -> tuple[list[list[int]], Any]:
        return self.generator.tokenize_prompts(prompts)

    def _generate_single_turn(self, prompt_ids: list[list[int]], images: Any, num_generations: int) -> TurnOutput:
        is_later_turn, self._has_generated_turn = self._has_generated_turn, True
        return self.generator.generate_turn(
            prompt_ids, images, num_generations, prefixes=self.response_prefixes, is_later_turn=is_later_turn
        )

    def _generate(self, prompts: list[Any]) -> GenerationOutput:
        with override_attribute(self, "_has_generated_turn", False):
            self._generation_output = GenerationOutput(*super()._generate(prompts))
        if self.tools:  # a signal may have aborted a later turn
            self.interrupt_handler.raise_if_interrupted()
        self.scorer.validate_images(self._generation_output.images)
        return self._generation_output

    # Scoring, advantages and log-probabilities.

    def _calculate_rewards(self, inputs: list[Row], *args: Any) -> Tensor:
        rollouts = self.generator.collect_rollouts(self._generation_output, inputs)
        self.scored_batch = self.scorer.score_rollouts(rollouts, self.reference.get_signals(self._generation_output))
        reward_table = super()._calculate_rewards(inputs, *args)
        return self.scored_batch.set_reward_table(reward_table, self.reward_func_names, self.reward_weights)

    def _generate_and_score_completions(self, inputs: list[Row]) -> Batch:
        rows = self.prepare_generation_inputs(inputs)
        with disable_reference_pass(self):  # the scoring pass usually yields the reference's log-probabilities too
            batch = super()._generate_and_score_completions(rows)
        if self.beta:
            batch["ref_per_token_logps"] = self.reference.compute_logprobs(batch)
        remove_duplicate_hooks(self.model)
        self.interrupt_handler.raise_if_interrupted()  # Ctrl-C also ends the grader's workers, invalidating the rewards
        loss_mask = mask_loss_inputs(self, batch)
        add_token_advantages(self, batch, loss_mask)
        return batch

    def _prepare_inputs(self, generation_batch: Any) -> Batch:
        return trim_token_advantages(super()._prepare_inputs(generation_batch))

    def _get_per_token_logps_and_entropies(
        self, model: Any, input_ids: Tensor, attention_mask: Tensor, logits_to_keep: int, **options: Any
    ) -> tuple[Tensor, Tensor | None, Tensor | None]:
        inputs = (model, input_ids, attention_mask, logits_to_keep)
        if not needs_trl_logprobs(self, options.get("images"), options.get("sampling_mask")):
            if self._step_contexts is not None and torch.is_grad_enabled():
                # Activation checkpointing recomputes the packed attention in the backward pass.
                self._step_contexts.enter_context(ModelRunner(self.model).use_packed_attention())
            return *compute_batch_logprobs(self, *inputs, batch_size=options.get("batch_size")), None
        # DeepSpeed gathers only the policy's parameters.
        with gather_for_inference(model) if model is self.ref_model else nullcontext():
            return super()._get_per_token_logps_and_entropies(*inputs, **options)

    # Checkpointing.

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        """Save the policy to `output_dir`, with unsharded weights. Call it on every rank."""
        with self.checkpoint_manager.select_saved_weights():
            if self.is_deepspeed_enabled:  # transformers needs a running engine, and may save no weights
                self._save(output_dir, self.checkpoint_manager.gather_state_dict())
            else:
                super().save_model(output_dir, _internal_call)

    def _save(self, output_dir: str | None = None, state_dict: Any = None) -> None:
        super()._save(output_dir, state_dict)
        self.checkpoint_manager.save_metadata(Path(output_dir or self.args.output_dir))

    def _save_checkpoint(self, model: Any, trial: Any) -> None:
        with self.checkpoint_manager.write_checkpoint(Path(get_output_directory(self, trial))):
            super()._save_checkpoint(model, trial)

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: Any = None) -> None:
        self.checkpoint_manager.load_weights(resume_from_checkpoint, model, load_adapter=super()._load_from_checkpoint)

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        super()._load_optimizer_and_scheduler(checkpoint)
        if checkpoint is not None:
            self.checkpoint_manager.load_state(Path(checkpoint))
