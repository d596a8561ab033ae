"""`rlmech train`, or `rlmech rlfr run`, for launchers: accelerate launch scripts/train.py CONFIG [KEY=VALUE ...]"""

import sys
from contextlib import suppress

from rlmech.cli import main
from rlmech.config.composition import is_rlfr_config
from rlmech.distributed.context import run_and_exit
from rlmech.errors import UserError


def select_command(arguments: list[str]) -> list[str]:
    """Return the name of the command that runs the config in `arguments`, as words."""
    config = next((argument for argument in arguments if not argument.startswith("-")), "")
    with suppress(UserError):  # `train` reports an invalid config
        if is_rlfr_config(config):
            return ["rlfr", "run"]
    return ["train"]


if __name__ == "__main__":
    sys.argv[1:1] = select_command(sys.argv[1:])
    run_and_exit(main)
