"""`--dry-run`: the validation that a run performs before its first step, without the model's weights."""

import copy
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import torch
from peft import get_peft_model
from transformers import AutoTokenizer, PreTrainedModel, PreTrainedTokenizerBase

from rlmech.backends import select_backend
from rlmech.data.sources import SourceError
from rlmech.distributed.zero3_parameters import disable_zero3_init
from rlmech.errors import UserError
from rlmech.models.backends import set_backend
from rlmech.models.base_model import select_hub_kwargs
from rlmech.models.loading import ModelSource, get_context_length, read_model_config
from rlmech.models.random_models import build_random_model
from rlmech.models.runner import ModelRunner
from rlmech.rewards import Reward
from rlmech.runs.inputs import hash_problems, prepare_problems, reject_redacted_values
from rlmech.runs.memory_estimate import build_meta_model
from rlmech.runs.resolution import ResolvedConfig
from rlmech.runs.run import validate_benchmarks, validate_run_directory
from rlmech.runs.run_directory import RunDirectory
from rlmech.signals import Hidden, LensDivergence, Signal, StepAttention, validate_signals
from rlmech.signals.types import resolve_signal_layers
from rlmech.training.arguments import MIXED_PRECISION_DTYPES
from rlmech.training.dataset import load_rows, split_rows


class DryRun:
    """Runs the checks of `resolved`, and records the completed and the skipped ones. A failure is a `UserError`."""

    def __init__(self, resolved: ResolvedConfig) -> None:
        self.resolved = resolved
        self.lines: list[str] = []

    def format_results(self) -> str:
        """Return the results as YAML comments."""
        lines = [*self.lines, "Not checked: the model's weights, which a dry run does not load."]
        return "#\n" + "".join(f"# {' '.join(line.split())}\n" for line in lines)

    @contextmanager
    def skip_unreachable_data(self, subject: str) -> Iterator[None]:
        """Record that `subject` was not checked, if the block cannot fetch a Hub dataset."""
        try:
            yield
        except SourceError as error:
            self.lines.append(f"Not checked: {subject}. {error}")

    def read_model_source(self) -> ModelSource | None:
        """Return the model's config, or None if it is a Hub model that cannot be fetched."""
        name = self.resolved.config.model
        try:
            return read_model_config(name, **self.resolved.load_kwargs)
        except UserError as error:
            self._skip_unreachable_model(error, "the prompts, the backend and the signals")
            return None

    def load_tokenizer(self, source: ModelSource) -> PreTrainedTokenizerBase | None:
        """Return the tokenizer that `load_model` would, or None if the Hub's files cannot be fetched."""
        kwargs = self.resolved.load_kwargs
        name, revision = source.base, source.base_kwargs["revision"]
        if source.adapter and Path(source.adapter, "tokenizer_config.json").exists():
            name, revision = source.adapter, None
        try:
            return AutoTokenizer.from_pretrained(
                name, revision=revision, trust_remote_code=kwargs["trust_remote_code"], **select_hub_kwargs(kwargs)
            )
        except (OSError, ValueError) as error:
            load_error = UserError(f"Cannot load the tokenizer of {name!r}. ({str(error).splitlines()[0]})")
            load_error.__cause__ = error
            self._skip_unreachable_model(load_error, "the prompts")
            return None

    def check_model(self, source: ModelSource, signals: Sequence[Signal], backend: str) -> int:
        """Check the LoRA targets, the requested `backend` and `signals`, and return the model's context length."""
        resolved = self.resolved
        model = build_meta_model(source.config, resolved.dtype)
        if quantization := source.base_kwargs.get("quantization_config"):
            model.config.quantization_config = quantization
        if layer_count := len(ModelRunner(model).layers):
            for signal in signals:
                resolve_signal_layers(signal, layer_count)
        context_length = get_context_length(model)
        if resolved.lora and not source.adapter:
            try:
                with disable_zero3_init(), torch.device("meta"):
                    model = get_peft_model(model, copy.deepcopy(resolved.lora))
            except ValueError as error:
                raise UserError(f"In `lora`: {error}") from error
        args = resolved.args
        autocast_dtype = MIXED_PRECISION_DTYPES.get(args.mixed_precision)
        selected = select_backend(model, backend, device=args.device, autocast_dtype=autocast_dtype)
        self.lines.append(f"Checked: the backend is {selected} on this machine's {args.device.type}.")
        if layer_signals := [signal for signal in signals if isinstance(signal, StepAttention) and signal.layers]:
            self.lines.append("Not checked: StepAttention with explicit `layers`, which the small model does not have.")
            signals = [signal for signal in signals if signal not in layer_signals]
        if signals and (small_model := self._build_small_model(source)):
            set_backend(small_model, selected)
            validate_signals(small_model, [_use_default_layers(signal) for signal in signals])
            names = ", ".join(dict.fromkeys(type(signal).__name__ for signal in signals))
            self.lines.append(f"Checked: the signals {names}, on a small random model of this config.")
        return context_length

    def _build_small_model(self, source: ModelSource) -> PreTrainedModel | None:
        try:
            with disable_zero3_init():
                return build_random_model(source.config)
        except Exception as error:  # the reduction is heuristic, and the run verifies signals on the full model
            self.lines.append(f"Not checked: the signals, since no small model of this config can be built: {error}")
            return None

    def _skip_unreachable_model(self, error: UserError, subject: str) -> None:
        """Record that `subject` was not checked if `error` is a failure to reach the Hub, and otherwise raise it."""
        name = self.resolved.config.model
        path = Path(name)
        is_local = path.exists() or name.startswith((".", "/", "~")) or (len(path.parts) > 1 and path.parent.is_dir())
        if is_local or not isinstance(error.__cause__, OSError):
            raise error
        self.lines.append(f"Not checked: {subject}. {error}")


def check_run(resolved: ResolvedConfig) -> str:
    """Raise `UserError` where the run of `resolved` would, and return the results of the checks as YAML comments."""
    config = resolved.config
    dry_run = DryRun(resolved)
    directory = RunDirectory(Path(resolved.args.output_dir))
    provenance = validate_run_directory(resolved, directory).get("provenance", {})
    reject_redacted_values(config)
    with dry_run.skip_unreachable_data("the benchmarks of `eval`"):
        validate_benchmarks(config)
    rows = None
    with dry_run.skip_unreachable_data("the data and the prompts"):
        rows = load_rows(config.data, resolved.needs_answers)

    tokenizer = None
    if source := dry_run.read_model_source():
        backend = provenance.get("backend", config.backend)
        context_length = dry_run.check_model(source, list_signals(resolved.rewards), backend)
        tokenizer = dry_run.load_tokenizer(source)
    if rows is not None and tokenizer is not None:
        train, holdout = problems = prepare_problems(rows, resolved, tokenizer, context_length, provenance).problems
        if provenance and hash_problems(problems) != provenance["data_fingerprint"]:
            raise UserError(
                f"{directory.path} holds a different run: the data fingerprint has changed. Revert the data, or choose "
                "another `trainer.output_dir`."
            )
        dry_run.lines.append(f"Checked: the data, with {len(train):,} training and {len(holdout):,} held-out prompts.")
    elif rows is not None:
        train, holdout = split_rows(rows, config.data, resolved.needs_answers)
        dry_run.lines.append(f"Checked: the data, with {len(train):,} training and {len(holdout):,} held-out rows.")
    return dry_run.format_results()


def list_signals(rewards: Iterable[object]) -> list[Signal]:
    """Return the signals of `rewards`, among which TRL's reward functions have none."""
    return [signal for reward in rewards if isinstance(reward, Reward) for signal in reward.signals()]


def _use_default_layers(signal: Signal) -> Signal:
    """Return `signal` for a small model, which lacks the full model's layer indices."""
    if isinstance(signal, LensDivergence):
        return replace(signal, layers=None)
    return Hidden(1) if isinstance(signal, Hidden) else signal
