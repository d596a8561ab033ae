"""`rlmech rlfr --dry-run`: the validation that the stages perform, without the model's weights or any probe."""

from pathlib import Path

from rlmech.config.rlfr_loader import RlfrConfig
from rlmech.rlfr.context import RlfrContext
from rlmech.rlfr.pipeline import resolve_rlfr_config
from rlmech.runs.dry_run import DryRun, list_signals
from rlmech.runs.run import validate_benchmarks
from rlmech.signals import Hidden
from rlmech.storage.manifest import RLFR_RUN
from rlmech.storage.paths import validate_output_directory
from rlmech.text.prompts import PromptBuilder, validate_prompt_lengths


def check_rlfr_run(config: RlfrConfig, stage: str, *, has_data: bool = True) -> str:
    """Raise `UserError` where `stage` would, and return the results of the checks as YAML comments.

    `has_data` is false if `data.source` is a recipe's placeholder for the user's file.
    """
    resolved = resolve_rlfr_config(config)
    dry_run = DryRun(resolved)
    validate_output_directory(Path(config.trainer["output_dir"]), RLFR_RUN)
    with dry_run.skip_unreachable_data("the benchmarks of `eval`"):
        validate_benchmarks(config)
    run = None
    if has_data:
        with dry_run.skip_unreachable_data("the data and the prompts"):
            run = RlfrContext(config, resolved.dtype, resolved.args)
    else:
        dry_run.lines.append(f"Not checked: the data. Set `data.source` to your own, in place of {config.data.source}.")
    if run:
        if stage not in ("label", "fit"):
            run.validate_labeler()
        sizes = ", ".join(f"{len(records):,} {split}" for split, records in run.splits.items())
        dry_run.lines.append(f"Checked: the data, whose splits have {sizes} prompts.")

    if source := dry_run.read_model_source():
        signals = [Hidden(1), *list_signals(resolved.rewards[1:])]  # the first reward needs the fitted probes
        context_length = dry_run.check_model(source, signals, config.backend)
        if run and (tokenizer := dry_run.load_tokenizer(source)) is not None:
            metadata = run.metadata
            examples = [(example.prompt, example.response) for example in metadata.examples]
            builder = PromptBuilder(
                tokenizer, metadata.system_prompt, metadata.instruction, examples, metadata.chat_template_kwargs
            )
            for records in run.splits.values():
                validate_prompt_lengths([builder.encode_prompt(row["prompt"]) for row in records], context_length)
    return dry_run.format_results()
