"""`rlmech train`."""

from pathlib import Path

from rlmech.cli.evaluation_output import print_evaluation_summary
from rlmech.cli.run_arguments import (
    BackendOption,
    ConfigArgument,
    DevicesOption,
    DryRunOption,
    OverridesArgument,
    add_backend_override,
    prepare_training_command,
    print_dry_run,
)
from rlmech.utils.logging import IS_MAIN_RANK


def train_model(
    config: ConfigArgument,
    overrides: OverridesArgument = None,
    backend: BackendOption = None,
    dry_run: DryRunOption = False,
    devices: DevicesOption = None,
) -> None:
    """Train a model with GRPO and the config's rewards, or resume the run."""
    from rlmech.config.run import load_config

    prepare_training_command(dry_run, devices)
    run_config = load_config(config, add_backend_override(overrides, backend))
    if dry_run:
        from rlmech.runs.dry_run import check_run
        from rlmech.runs.resolution import ResolvedConfig

        resolved = ResolvedConfig(run_config)
        print_dry_run(resolved.format_dry_run(devices) + check_run(resolved))
        return
    from rlmech.runs.run import train

    summary = train(run_config)
    if not IS_MAIN_RANK:
        return
    holdout = summary.get("holdout", {})
    if "after" in holdout:
        print(f"Held-out accuracy: {holdout['before']:.1%} → {holdout['after']:.1%} on {holdout['problems']} problems")
    print_evaluation_summary(summary.get("eval", {}))
    print(f"Report: {Path(run_config.trainer['output_dir']) / 'report.html'}")
