"""A study's phases: fit the probe, select candidates on the validation problems, then train and test each seed.

data/                the problems, and their prompt settings
base/TEST/           the untrained model's evaluations
probe/               the model's own samples, their labels and the probe
choice/ARM/TRIAL/    a candidate's run and its validation
audits/ARM/          `rlmech audit` of the chosen settings
seed-N/ARM/          a run, in train/, and its evaluations
"""

import json
from collections.abc import Mapping
from copy import deepcopy
from pathlib import Path
from typing import Any

from rlmech.config.run import Config, load_config
from rlmech.config.validation import validate_config
from rlmech.data.files import read_file
from rlmech.data.writers import format_yaml, write_rows
from rlmech.errors import UserError
from rlmech.evaluation import EvalSettings
from rlmech.storage.atomic import write_json
from rlmech.storage.files import read_json
from rlmech.text.prompts import convert_to_messages, get_prompt_key, insert_examples
from rlmech.text.stop_strings import get_stop_strings
from rlmech.utils.hashing import hash_json
from rlmech.utils.logging import get_logger
from scripts.study.config import Choice, StudyConfig, format_overrides
from scripts.study.equations import find_equations
from scripts.study.jobs import Command, Job, JobRunner
from scripts.study.problems import select_rows, write_hashed_file, write_hashed_rows

logger = get_logger(__name__)

CHOICE_SEED = 0
LABELED_FILE_NAME = "labelled.jsonl"
REPORT_SETTINGS = {"target", "window"}


def run_study(study: StudyConfig, output_directory: Path, concurrency: int = 1) -> None:
    """Run every phase of `study` in `output_directory`, with at most `concurrency` jobs running."""
    output_directory = output_directory.resolve()
    if any(output_directory.glob("[!.]*")) and not (output_directory / "data").is_dir():
        raise UserError(f"{output_directory} contains files that do not belong to a study. Choose another --out.")
    builder = JobBuilder(study, output_directory)
    runner = JobRunner(output_directory, concurrency)
    probe_jobs = [builder.build_probe_job()] if any(builder.uses_probe(name) for name in study.arms) else []
    runner.run_jobs(probe_jobs + ([builder.build_base_job()] if study.seeds else []))

    runner.run_jobs(
        [builder.build_trial_job(name, choice) for name in study.arms for choice in builder.list_candidates(name)]
    )
    trials = {name: builder.read_trial_results(name) for name in study.arms}
    chosen = {name: select_best_choice(arm.get_default_choice(), trials[name]) for name, arm in study.arms.items()}
    for name in filter(trials.get, trials):
        logger.info(f"{name}: chose {chosen[name]}")

    choices = {name: chosen[arm.like or name] for name, arm in study.arms.items()}
    jobs = [builder.build_audit_job(name, choices[name]) for name, arm in study.arms.items() if arm.audit]
    jobs += [
        builder.build_seed_job(name, choices[name], seed) for seed in range(1, study.seeds + 1) for name in study.arms
    ]
    runner.validate_jobs(jobs)
    arms = {
        name: {"like": arm.like, "chosen": choices[name], "trials": trials[name]} for name, arm in study.arms.items()
    }
    write_json(
        output_directory / "study.json",
        {"arms": arms, "tests": list(builder.tests), **study.model_dump(include=REPORT_SETTINGS)},
    )
    runner.run_jobs(jobs)


def select_best_choice(default_choice: Choice, trials: list[dict[str, Any]]) -> Choice:
    """Select each option's value from the best of the `trials` that vary it. The earlier candidate wins a tie."""
    chosen = deepcopy(default_choice)
    for reward, options in default_choice.items():
        for key, value in options.items():
            if varying_trials := [trial for trial in trials if trial["choice"][reward][key] != value]:
                best = max([trials[0], *varying_trials], key=lambda trial: trial["accuracy"])
                chosen[reward][key] = best["choice"][reward][key]
    return chosen


class JobBuilder:
    """Builds a study's jobs without running them."""

    def __init__(self, study: StudyConfig, output_directory: Path) -> None:
        self.study = study
        self.output_directory = output_directory
        self.data_directory = output_directory / "data"
        self.probe_directory = output_directory / "probe" / "fit"
        self.rows = select_rows("problems", study.problems)
        self.train_path = write_hashed_rows(self.data_directory, "train", self.rows)
        excluded_keys = set(map(get_prompt_key, self.rows))
        rows = select_rows("validation", study.validation, excluded_keys)
        self.validation = self._write_custom_benchmark("validation", rows)
        excluded_keys |= set(map(get_prompt_key, rows))
        self.tests: dict[str, dict[str, Any]] = {}
        for name, test in study.tests.items():
            if test.benchmark:
                test_options = test.model_dump(include={"benchmark", "limit"}) | {"data": test.source}
                self.tests[name] = {key: value for key, value in test_options.items() if value}
            elif test.source:
                self.tests[name] = self._write_custom_benchmark(name, select_rows(name, test, excluded_keys))
            else:
                logger.warning(f"The test {name!r} is skipped. Pass its file as tests.{name}.source=FILE.")
        for test in self.tests.values():  # reject a misspelled option before training
            options = study.eval | test
            validate_config(EvalSettings, {"benchmarks": options.pop("benchmark"), **options}, "eval")
        self.configs = {
            name: self._resolve_config(name, arm.get_default_choice())[1] for name, arm in study.arms.items()
        }
        self.baseline = next(iter(self.configs.values()))
        for name, config in self.configs.items():
            if "accuracy" not in [entry["name"] for entry in config.rewards]:
                raise UserError(f"The arm {name!r} needs a reward named `accuracy`, for its training curve.")

    def uses_probe(self, name: str) -> bool:
        return any(entry.get("path") == str(self.probe_directory) for entry in self.configs[name].rewards)

    def build_base_job(self) -> Job:
        directory = self.output_directory / "base"
        config = self.baseline
        commands = [
            self._build_eval_command(config.model, config, directory / name, test) for name, test in self.tests.items()
        ]
        return Job(directory, commands)

    def build_probe_job(self) -> Job:
        """Build the job that samples the base model as training does, labels the equations, and fits the probe."""
        directory = self.probe_directory.parent
        config = self.baseline
        probe_config = self.study.probe
        sampling = {key: config.trainer.get(key, 1.0) for key in ("temperature", "top_p")}
        sampling |= {"samples": probe_config.samples, "max_tokens": config.trainer.get("max_completion_length")}
        problems = self._write_custom_benchmark("probe", self.rows[: probe_config.problems])
        sample_command = self._build_eval_command(config.model, config, directory / "samples", problems | sampling)
        labeled_path = directory / LABELED_FILE_NAME
        options = {"model": config.model, "method": "probe", "label": "spans", "steps": config.steps}
        # A probe that is no better than chance is still used, and the report gives its AUC.
        arguments = [
            "detect",
            "fit",
            str(labeled_path),
            *_format_options(options | {"out": self.probe_directory}),
            "--force",
        ]
        fit_command = Command(
            "fit", arguments, options, prepare=lambda: label_steps(directory / "samples", config, labeled_path)
        )
        return Job(directory, [sample_command, fit_command])

    def list_candidates(self, name: str) -> list[Choice]:
        """List the default choice, then each choice that changes one option. The list is empty if there are none."""
        arm = self.study.arms[name]
        default_choice = arm.get_default_choice()
        variants = [
            default_choice | {reward: default_choice[reward] | {key: value}}
            for reward, options in arm.candidates.items()
            for key, values in options.items()
            for value in values[1:]
        ]
        return [default_choice, *variants] if variants else []

    def build_trial_job(self, name: str, choice: Choice) -> Job:
        directory = self.output_directory / "choice" / name / hash_json(choice)[:8]
        return self._build_train_job(directory, name, choice, CHOICE_SEED, {"validation": self.validation})

    def read_trial_results(self, name: str) -> list[dict[str, Any]]:
        trials = []
        for choice in self.list_candidates(name):
            result = read_json(self.build_trial_job(name, choice).directory / "validation" / "summary.json")["custom"]
            trials.append({"choice": choice, "accuracy": result["accuracy"], "interval": result["interval"]})
        return trials

    def build_audit_job(self, name: str, choice: Choice) -> Job:
        arguments, config = self._resolve_config(name, choice)
        prompts = self.study.arms[name].audit
        inputs = self._get_train_inputs(name, config) | {"prompts": prompts}
        command = Command("audit", ["audit", *arguments, f"--prompts={prompts}", "--json"], inputs)
        return Job(self.output_directory / "audits" / name, [command])

    def build_seed_job(self, name: str, choice: Choice, seed: int) -> Job:
        return self._build_train_job(self.output_directory / f"seed-{seed}" / name, name, choice, seed, self.tests)

    def _build_train_job(self, directory: Path, name: str, choice: Choice, seed: int, tests: Mapping[str, Any]) -> Job:
        run_directory = str(directory / "train")
        arguments, config = self._resolve_config(name, choice, seed=seed, output_dir=run_directory)
        train = Command("train", ["train", *arguments], self._get_train_inputs(name, config), self.study.launcher)
        evals = [self._build_eval_command(run_directory, config, directory / key, test) for key, test in tests.items()]
        return Job(directory, [train, *evals])

    def _resolve_config(self, name: str, choice: Choice, **trainer: Any) -> tuple[list[str], Config]:
        """Return the arguments of `rlmech train` for the arm `name`, and the config that they resolve to."""
        arm = self.study.arms[name]
        base_arm = self.study.arms[arm.like or name]
        data = dict.fromkeys(["config", "split", "limit", "columns"]) | {"source": str(self.train_path), "holdout": 0}
        layers = [self.study.train, base_arm.train, {"rewards": choice}, arm.train if arm.like else {}]
        layers.append({"data": data, "eval": None, "trainer": {"logging_steps": 1, **trainer}})
        recipe = arm.recipe or base_arm.recipe or self.study.recipe
        overrides = [override for layer in layers for override in format_overrides(layer)]
        for entry in load_config(recipe, overrides).rewards:
            if entry["type"] == "probe" and "path" not in entry:
                overrides += format_overrides({"rewards": {entry["name"]: {"path": str(self.probe_directory)}}})
        return [recipe, *overrides], load_config(recipe, overrides)

    def _get_train_inputs(self, name: str, config: Config) -> dict[str, Any]:
        inputs = config.model_dump(mode="json", exclude_defaults=True)
        inputs["rewards"] = {entry["name"]: entry for entry in config.rewards}
        if self.uses_probe(name):
            labeled_path = self.probe_directory.parent / LABELED_FILE_NAME
            inputs["probe_labels"] = hash_json(labeled_path.read_text(encoding="utf-8"))
        return inputs

    def _build_eval_command(
        self, model: str, config: Config, output_directory: Path, test: Mapping[str, Any]
    ) -> Command:
        prompt_settings = config.data.model_dump(include={"system_prompt", "instruction", "examples"})
        text = format_yaml({"data": {"source": self.train_path.name, **prompt_settings}}).replace("${", "\\${")
        options = {"ask_as": str(write_hashed_file(self.data_directory / "wording.yaml", text))}
        options |= _get_generation_options(config) | self.study.eval | dict(test)
        inputs = {"model": model, **options, "batch_size": None}  # `batch_size` does not affect the samples
        return Command(
            output_directory.name, ["eval", model, *_format_options(options | {"out": output_directory})], inputs
        )

    def _write_custom_benchmark(self, name: str, rows: list[dict[str, Any]]) -> dict[str, Any]:
        problems = [{"prompt": row["prompt"], "answer": row["answer"]} for row in rows]
        return {"benchmark": "custom", "data": str(write_hashed_rows(self.data_directory, name, problems))}


def _get_generation_options(config: Config) -> dict[str, Any]:
    """Return the options that give the base model the template arguments and stop strings that a run has by default."""
    options: dict[str, Any] = {}
    if template_kwargs := config.trainer.get("chat_template_kwargs"):
        options["chat_template_kwargs"] = json.dumps(template_kwargs)
    if stop_strings := get_stop_strings(config.trainer.get("generation_kwargs")):
        options["stop_strings"] = stop_strings
    return options


def _format_options(options: Mapping[str, Any]) -> list[str]:
    """Format `options` as command-line arguments. A list repeats its option."""
    lists = {key: value if isinstance(value, list) else [value] for key, value in options.items() if value is not None}
    return [f"--{key.replace('_', '-')}={value}" for key, values in lists.items() for value in values]


def label_steps(evaluation_directory: Path, config: Config, output_path: Path) -> None:
    """Write the samples in `evaluation_directory` with the training prompt, and a span for each incorrect equation."""
    data = config.data
    rows = []
    examples = [(example.prompt, example.response) for example in data.examples]
    for _, sample in read_file(evaluation_directory / "samples.jsonl", ()):
        incorrect_equations = [
            equation for equation in find_equations(sample["response"], sample["truncated"]) if not equation.is_correct
        ]
        prompt = convert_to_messages(insert_examples(sample["prompt"], examples), data.system_prompt, data.instruction)
        spans = [{"start": equation.start, "end": equation.end, "label": "wrong"} for equation in incorrect_equations]
        rows.append({"prompt": prompt, "response": sample["response"], "spans": spans})
    write_rows(output_path, rows)
