"""A memory-mapped store of hidden states."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Self

import numpy as np
import torch
from torch import Tensor

from rlmech.storage.atomic import finish_replacement, replace_entries, write_json
from rlmech.storage.files import convert_read_errors, read_json

INDEX_FILE = "index.json"
STATES_FILE = "states.bin"


class ActivationStore(Sequence[Tensor]):
    """One bfloat16 tensor of shape (num_tokens, num_layers, hidden_size) for each response."""

    def __init__(self, directory: Path) -> None:
        finish_replacement(directory)
        with convert_read_errors(directory / INDEX_FILE):
            index = read_json(directory / INDEX_FILE)
            self._offsets = index["ends"]
            shape = (self._offsets[-1], *index["shape"])
        # The mapping is read-only, because the kernel rejects a private writable mapping that is larger than memory.
        with convert_read_errors(directory / STATES_FILE):
            self._states = (
                np.memmap(directory / STATES_FILE, np.int16, "r", shape=shape) if shape[0] else np.zeros(shape)
            )

    @classmethod
    def write(cls, directory: Path, responses: Iterable[Tensor]) -> Self:
        """Stream each response's hidden states into `directory`, and open the result."""
        offsets = [0]
        token_shape = []
        with replace_entries(directory) as staging_directory:
            with (staging_directory / STATES_FILE).open("wb") as file:
                for hidden_states in responses:
                    file.write(hidden_states.to(torch.bfloat16).contiguous().view(torch.int16).numpy().tobytes())
                    offsets.append(offsets[-1] + len(hidden_states))
                    token_shape = list(hidden_states.shape[1:])
            write_json(staging_directory / INDEX_FILE, {"ends": offsets, "shape": token_shape})
        return cls(directory)

    def __len__(self) -> int:
        return len(self._offsets) - 1

    def __getitem__(self, index: int) -> Tensor:  # type: ignore[override]
        """Return a view of the mapped file, which must not be modified."""
        return torch.from_dlpack(self._states[self._offsets[index] : self._offsets[index + 1]]).view(torch.bfloat16)
