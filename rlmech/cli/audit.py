"""`rlmech audit`."""

import sys
from collections.abc import Mapping
from contextlib import redirect_stdout
from typing import Any

from rlmech.cli.output import format_estimate, print_json, print_table
from rlmech.cli.registration import JsonOption
from rlmech.cli.run_arguments import BackendOption, ConfigArgument, OverridesArgument, add_backend_override
from rlmech.cli.schema_options import SchemaOptions
from rlmech.config.commands import AuditConfig
from rlmech.utils.logging import IS_MAIN_RANK, escape_control_characters


def audit_config(
    *,
    config: ConfigArgument,
    overrides: OverridesArgument = None,
    backend: BackendOption = None,
    options: SchemaOptions[AuditConfig],
    as_json: JsonOption = False,
) -> None:
    """Measure each reward's AUC for correctness, and its correlation with response length, before training."""
    from rlmech.config.run import load_config

    settings = options.validate_values()
    run_config = load_config(config, add_backend_override(overrides, backend))
    with redirect_stdout(sys.stderr):  # DeepSpeed and users' rewards print, which would corrupt the output of --json
        from rlmech.runs.audit import audit_rewards

        result = audit_rewards(run_config, settings.prompts, settings.truth)
    if IS_MAIN_RANK:
        print_result = print_json if as_json else _print_audit_result
        print_result(result)


def _print_audit_result(result: Mapping[str, Any]) -> None:
    print(
        f"{result['prompts']} prompts × {result['samples']} responses: {result['mean_tokens']:.0f} tokens on average, "
        f"{result['truncated']:.0%} truncated."
    )
    if result["accuracy"] is None:
        print("No response could be graded. Add an `answer` column, or name the reward that decides with --truth.\n")
    else:
        print(
            f"{result['accuracy']:.0%} are right; {result['mixed_prompts']} prompts have both right and wrong ones.\n"
        )
    rewards = result["rewards"]
    rows = [
        [
            name,
            format_estimate(reward["auc"]),
            format_estimate(reward["auc_without_length"]),
            format_estimate(reward["length_share"], format_spec=".0%"),
        ]
        for name, reward in rewards.items()
    ]
    rows.append(["shortness alone", format_estimate(result["shortness"]), "", ""])
    print_table(["reward", "AUC (95% interval)", "without length", "share from length"], rows)
    if any(reward["auc"]["value"] is not None and not reward["auc"]["interval"] for reward in rewards.values()):
        print("Too few prompts have both right and wrong responses for an interval. Raise --prompts.")
    print()
    for name, reward in rewards.items():
        print(escape_control_characters(f"{name} {reward['verdict']}."))
