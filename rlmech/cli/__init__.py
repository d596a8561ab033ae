"""The command line. Each command parses its options, calls one function and prints the result.

A command imports its implementation when it runs, so that `--help` does not import torch.
"""

import sys
import traceback

import typer

from rlmech.cli import audit, check_model, detect, evaluate, export, rlfr, train, view
from rlmech.cli.registration import apply_logging_options, create_group, register_command
from rlmech.cli.run_arguments import ConfigCommand
from rlmech.errors import UserError
from rlmech.utils.logging import escape_control_characters, is_verbose
from rlmech.utils.process_settings import configure_process
from rlmech.utils.secrets import mask_secrets

app = typer.Typer(
    help="RL fine-tuning with rewards that are computed from a model's internals.",
    callback=apply_logging_options,
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,  # the boxed layout truncates long flags at 80 columns
)
register_command(app, "train", train.train_model, command_class=ConfigCommand)
register_command(app, "audit", audit.audit_config, command_class=ConfigCommand)
register_command(app, "eval", evaluate.evaluate_model)
register_command(app, "compare", evaluate.compare_evaluations)
register_command(app, "grade", evaluate.grade_responses)
register_command(app, "score", detect.score_responses)
register_command(app, "prune", detect.prune_responses)
register_command(app, "view", view.write_viewer_page)
register_command(app, "generate", rlfr.generate_response)
register_command(app, "export", export.export_run)
register_command(app, "check-model", check_model.check_model)

_detect_group = create_group("Fit a detector on labeled responses, and run it on others.")
register_command(_detect_group, "fit", detect.fit_and_report_detector)
register_command(_detect_group, "run", detect.predict_risks)
app.add_typer(_detect_group, name="detect")

_rlfr_group = create_group("RL from feature rewards: train a model to correct or retract its claims.")
for _stage, _description in rlfr.STAGE_DESCRIPTIONS.items():
    register_command(_rlfr_group, _stage, rlfr.run_stage, help_text=_description, command_class=ConfigCommand)
app.add_typer(_rlfr_group, name="rlfr")


def main() -> None:
    """Run the command in `sys.argv`. An expected error is one line without `--verbose`; any other is a traceback."""
    configure_process()
    try:
        app(prog_name="rlmech")
    except Exception as error:
        is_expected = isinstance(error, UserError | OSError)
        message = f"Error: {error}" if is_expected and not is_verbose() else traceback.format_exc().rstrip()
        sys.exit(escape_control_characters(mask_secrets(message)))  # a user's reward may quote its URL or key
