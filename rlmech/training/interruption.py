"""SIGTERM and SIGINT handling: discard the incomplete step, save the completed steps, and exit."""

import copy
import os
import random
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from transformers import TrainerCallback

from rlmech.training.checkpointing import is_generation_boundary
from rlmech.utils.logging import IS_MAIN_RANK, get_logger

if TYPE_CHECKING:
    from rlmech.training.trainer import MechGRPOTrainer

logger = get_logger(__name__)


class TrainingInterrupted(SystemExit):
    """Training ended on a signal. The exit status is 128 plus the signal number, as in a shell."""


class GenerationAborted(BaseException):
    """Ends generation early on one rank. It is not an `Exception`, which libraries would catch and retry."""


class StepStateSnapshot(TrainerCallback):
    """Records, after each step, the checkpointed state that an incomplete step changes."""

    def __init__(self, trainer: MechGRPOTrainer) -> None:
        self._trainer = trainer

    def on_step_end(self, *_: Any, **__: Any) -> None:
        self._reward_states = [copy.deepcopy(reward.state) for reward in self._trainer.rewards]
        self._num_input_tokens_seen = self._trainer.state.num_input_tokens_seen
        self._python_rng_state = random.getstate()
        self._numpy_rng_state = np.random.get_state()
        self._cpu_rng_state = torch.get_rng_state()
        self._cuda_rng_state = torch.cuda.get_rng_state() if torch.cuda.is_initialized() else None

    def restore_state(self) -> None:
        """Restore the rewards' states, the token count and the random number generators of the last completed step."""
        for reward, state in zip(self._trainer.rewards, self._reward_states, strict=True):
            reward.state = state
        self._trainer.state.num_input_tokens_seen = self._num_input_tokens_seen
        random.setstate(self._python_rng_state)
        np.random.set_state(self._numpy_rng_state)
        torch.set_rng_state(self._cpu_rng_state)
        if self._cuda_rng_state is not None:
            torch.cuda.set_rng_state(self._cuda_rng_state)


class InterruptHandler:
    """Defers the handling of a signal, since all ranks must exit together and between weight updates."""

    def __init__(self, trainer: MechGRPOTrainer) -> None:
        self._trainer = trainer
        self._signal_number = 0  # 0 until a signal arrives
        self._aborts_immediately = False
        self._snapshot = StepStateSnapshot(trainer)
        trainer.add_callback(self._snapshot)

    @property
    def can_interrupt(self) -> bool:
        """False while a generation batch is partly consumed, since checkpoints do not store its rollouts."""
        trainer = self._trainer
        return is_generation_boundary(trainer.args, trainer.state) or trainer.control.should_training_stop

    @contextmanager
    def handle_signals(self, save_checkpoint: Callable[[], None]) -> Iterator[None]:
        """Handle signals during the training loop, and call `save_checkpoint` if one interrupts it."""
        with self._install_handlers():
            try:
                yield
                if self._trainer.args.save_strategy != "no":  # or the finished run's weights would be lost
                    self.raise_if_interrupted()
            except TrainingInterrupted:
                self._save_completed_steps(save_checkpoint)
                raise

    def raise_if_interrupted(self) -> None:
        """Raise `TrainingInterrupted` on all ranks if any rank received a signal. Call it on every rank."""
        if not self.can_interrupt:
            return
        accelerator = self._trainer.accelerator
        signal_numbers = accelerator.gather(torch.tensor([self._signal_number], device=accelerator.device))
        if signal_number := int(signal_numbers.max()):
            raise TrainingInterrupted(128 + signal_number)

    def abort_if_interrupted(self) -> None:
        """Raise `GenerationAborted` if this rank received a signal."""
        if self._signal_number and self.can_interrupt:
            raise GenerationAborted

    def make_abortable(self, function: Callable[..., Any], aborted_result: Any) -> Callable[..., Any]:
        """Wrap `function` to return `aborted_result` as soon as a signal arrives. It must not wait for other ranks."""

        def call_function(*args: Any, **kwargs: Any) -> Any:
            try:
                try:
                    self._aborts_immediately = True
                    self.abort_if_interrupted()
                    return function(*args, **kwargs)
                finally:
                    self._aborts_immediately = False
            except GenerationAborted:
                return aborted_result

        return call_function

    @contextmanager
    def _install_handlers(self) -> Iterator[None]:
        with ExitStack() as stack:
            if threading.current_thread() is threading.main_thread():
                for signal_number in (signal.SIGTERM, signal.SIGINT):
                    previous_handler = signal.signal(signal_number, self._record_signal)
                    stack.callback(signal.signal, signal_number, previous_handler or signal.SIG_DFL)
            try:
                yield
            finally:
                self._signal_number = 0

    def _record_signal(self, signal_number: int, _frame: Any) -> None:
        # A second SIGINT exits at once. A second SIGTERM does not, since a scheduler and a launcher both send one.
        if signal_number == self._signal_number == signal.SIGINT:
            raise KeyboardInterrupt
        if IS_MAIN_RANK and not self._signal_number:
            os.write(2, b"\nStopping. Ctrl-C again quits without saving.\n")  # logging is not reentrant
        self._signal_number = signal_number
        if self._aborts_immediately:
            self._aborts_immediately = False
            raise GenerationAborted

    def _save_completed_steps(self, save_checkpoint: Callable[[], None]) -> None:
        step = self._trainer.state.global_step
        if self._trainer.args.save_strategy == "no":
            logger.warning(f"Interrupted after step {step}. No checkpoint was saved, since `save_strategy` is `no`.")
            return
        schedule = self._trainer.checkpoint_manager.schedule
        if step > schedule.last_saved_step:
            self._snapshot.restore_state()
            schedule.is_automatic_save = True
            save_checkpoint()
        logger.info(f"Interrupted after step {step}. Run the same command to resume.")
