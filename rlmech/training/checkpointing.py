"""Checkpoint saving with a completion marker, rotation, and bit-identical resumption."""

import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Any

from accelerate.utils import broadcast_object_list
from peft import PeftModel
from torch.optim.lr_scheduler import LambdaLR
from transformers import TrainerCallback, TrainerControl, TrainerState
from trl import GRPOConfig

from rlmech.compat.transformers_trainer import disable_checkpoint_rotation, override_save_options
from rlmech.distributed.zero3_parameters import disable_zero3_init, gather_state_dict, set_parameter
from rlmech.errors import UserError
from rlmech.models.base_model import describe_model
from rlmech.models.fingerprint import get_lineage
from rlmech.storage.checkpoints import (
    delete_checkpoint,
    find_intact_checkpoint,
    list_checkpoints,
    read_checkpoint_manifest,
    validate_saved_model,
    write_completion_marker,
)
from rlmech.storage.disk import convert_disk_full_errors
from rlmech.storage.files import DamagedFileError
from rlmech.text.stop_strings import get_stop_strings
from rlmech.training.base_files import copy_processor_files, needs_saved_embeddings

if TYPE_CHECKING:
    from rlmech.training.trainer import MechGRPOTrainer

SAVE_INTERVAL_SECONDS = 15 * 60


def is_generation_boundary(args: GRPOConfig, state: TrainerState) -> bool:
    """Return whether the last completed step consumed its generation batch, which checkpoints do not hold."""
    micro_step_count = state.global_step * args.gradient_accumulation_steps
    return micro_step_count % (args.steps_per_generation * args.num_iterations) == 0


class SaveSchedule(TrainerCallback):
    """Defers each save to a generation boundary, and adds automatic saves at most `SAVE_INTERVAL_SECONDS` apart."""

    is_automatic_save = False  # whether the save in progress was not requested by `save_strategy`
    last_saved_step: int
    _is_save_requested: bool
    _last_save_time: float
    _batch_start_time: float

    def on_train_begin(self, args: GRPOConfig, state: TrainerState, *_: Any, **__: Any) -> None:
        self.on_save(args, state)
        state.compute_steps(args, state.max_steps)  # or a checkpoint's intervals would override those of `args`

    def on_step_end(self, args: GRPOConfig, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        self._is_save_requested |= control.should_save
        if args.save_strategy == "no" or control.should_training_stop:
            return
        control.should_save = False
        if is_generation_boundary(args, state):
            now = time.monotonic()
            next_boundary_time = now + (now - self._batch_start_time)
            self._batch_start_time = now
            (is_due,) = broadcast_object_list([next_boundary_time - self._last_save_time > SAVE_INTERVAL_SECONDS])
            control.should_save = self._is_save_requested or is_due
        self.is_automatic_save = control.should_save and not self._is_save_requested

    def on_save(self, args: GRPOConfig, state: TrainerState, *_: Any, **__: Any) -> None:
        self._is_save_requested = False
        self.is_automatic_save = False
        self.last_saved_step = state.global_step
        self._last_save_time = self._batch_start_time = time.monotonic()


class CheckpointManager:
    """Adds rlmech's state and a completion marker to a trainer's checkpoints, rotates them, and loads them."""

    def __init__(self, trainer: MechGRPOTrainer) -> None:
        self._trainer = trainer
        self.schedule = SaveSchedule()
        trainer.add_callback(self.schedule)
        args = trainer.args
        stop_strings = get_stop_strings(args.generation_kwargs)
        self._metadata = describe_model(trainer.model, args.chat_template_kwargs, stop_strings, args.model_init_kwargs)
        self._lineage = get_lineage(trainer.model)

    def find_latest_checkpoint(self) -> str:
        """Return the latest complete and undamaged checkpoint in `output_dir`, or raise `UserError`."""
        output_directory = Path(self._trainer.args.output_dir)
        latest = find_intact_checkpoint(output_directory, for_resume=True)
        if not latest:
            raise UserError(f"{output_directory} has no complete checkpoint to resume from.")
        _, path = latest
        return str(path)

    def resolve_checkpoint(self, resume_from_checkpoint: str | bool | None) -> str | None:
        """Return the validated checkpoint that the argument of `train` selects, or None to start at step 0."""
        if resume_from_checkpoint is True:
            return self.find_latest_checkpoint()
        if not resume_from_checkpoint:
            return None
        validate_saved_model(Path(resume_from_checkpoint), for_resume=True)
        return resume_from_checkpoint

    def select_saved_weights(self) -> AbstractContextManager[None]:
        """Return a context in which the policy saves only its active adapter, and not that adapter's frozen copies."""
        model = self._trainer.model
        if not isinstance(model, PeftModel):
            return nullcontext()
        saves_embeddings = needs_saved_embeddings(model, self._trainer.args.model_init_kwargs)
        return override_save_options(
            model, selected_adapters=[model.active_adapter], save_embedding_layers=saves_embeddings
        )

    def gather_state_dict(self) -> dict[str, Any]:
        """Gather the unsharded weights to save, on the rank that saves. Call it on every rank."""
        model = self._trainer.model
        args = self._trainer.args
        is_adapter_only = isinstance(model, PeftModel) and not needs_saved_embeddings(model, args.model_init_kwargs)
        return gather_state_dict(model, trained_only=is_adapter_only, keep=args.should_save)

    def save_metadata(self, directory: Path) -> None:
        """Add the model's metadata and processor files to the saved model in `directory`."""
        if self._trainer.args.should_save:
            self._metadata.save(directory)
            copy_processor_files(self._trainer.model, directory, self._trainer.args.model_init_kwargs)

    def write_completion_marker(self, directory: Path, step: int, **state: Any) -> None:
        """Mark `directory` as complete at `step`, and store the JSON values `state` in its manifest."""
        write_completion_marker(directory, step, base=self._metadata.base_hash, lineage=self._lineage, **state)

    @contextmanager
    def write_checkpoint(self, output_directory: Path) -> Iterator[None]:
        """Complete the checkpoint that the block saves in `output_directory`. Enter it on every rank.

        The marker is written after all ranks have saved, and old checkpoints are deleted only after that.
        """
        trainer = self._trainer
        step = trainer.state.global_step
        directory = output_directory / f"checkpoint-{step}"
        if trainer.args.should_save:
            delete_checkpoint(directory)
        trainer.accelerator.wait_for_everyone()
        try:
            with convert_disk_full_errors(output_directory), disable_checkpoint_rotation(trainer.args):
                yield
                trainer.reference.save_state(directory)
                trainer.accelerator.wait_for_everyone()
                if trainer.args.should_save:
                    states = {reward.name: reward.state for reward in trainer.rewards}
                    self.write_completion_marker(directory, step, rewards=states, timed=self.schedule.is_automatic_save)
        except UserError:
            delete_checkpoint(directory)
            raise
        if trainer.args.should_save:
            self._rotate_checkpoints(output_directory, step)
        trainer.accelerator.wait_for_everyone()

    def load_weights(self, checkpoint: str, model: Any, load_adapter: Callable[[str, Any], None]) -> None:
        """Load `checkpoint` into `model`, or into the policy if that is None. `load_adapter` loads a PEFT model."""
        model = self._trainer.accelerator.unwrap_model(self._trainer.model if model is None else model)
        with disable_zero3_init():
            if isinstance(model, PeftModel):
                load_adapter(checkpoint, model)
                return
            # Some models are saved under legacy parameter names, which transformers' trainer skips with a warning.
            saved_model = type(model).from_pretrained(checkpoint, dtype="auto", use_kernels=False)
        for name, parameter in model.named_parameters():
            set_parameter(parameter, saved_model.get_parameter(name))

    def load_state(self, checkpoint: Path) -> None:
        """Restore the rewards and the reference from `checkpoint`, and recompute the learning rate."""
        manifest = read_checkpoint_manifest(checkpoint)
        if not manifest:
            return  # `GRPOTrainer` wrote this checkpoint
        trainer = self._trainer
        for reward in trainer.rewards:
            reward.state = manifest["rewards"].get(reward.name, {})
        trainer.reference.load_state(checkpoint)
        if isinstance(trainer.lr_scheduler, LambdaLR):  # a finished schedule saved a rate of 0; `max_steps` may differ
            trainer.lr_scheduler.last_epoch -= 1
            trainer.lr_scheduler.step()

    def _rotate_checkpoints(self, output_directory: Path, step: int) -> None:
        """Delete the automatic checkpoints before `step` and those over `save_total_limit`, except the best one."""
        best_checkpoint = self._trainer.state.best_model_checkpoint
        best_path = Path(best_checkpoint) if best_checkpoint else None
        earlier_paths = [
            path for saved_step, path in list_checkpoints(output_directory) if saved_step < step and path != best_path
        ]
        retained_paths = [path for path in earlier_paths if not _is_automatic_checkpoint(path)]
        limit = self._trainer.args.save_total_limit or 0
        if limit > 0:
            is_best_earlier = best_path is not None and best_path.name != f"checkpoint-{step}"
            retained_count = max(0, limit - 1 - is_best_earlier)
            retained_paths = retained_paths[max(0, len(retained_paths) - retained_count) :]
        for path in earlier_paths:
            if path not in retained_paths:
                delete_checkpoint(path)


def _is_automatic_checkpoint(checkpoint: Path) -> bool:
    """Return whether the user did not request `checkpoint`. One with a damaged manifest counts as requested."""
    try:
        return bool(read_checkpoint_manifest(checkpoint).get("timed"))
    except DamagedFileError:
        return False
