"""The state that all stages of a run share: its config, splits, labeler, loaded policy and output directory."""

from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

from trl import GRPOConfig

from rlmech.config.rlfr import AnnotationsConfig
from rlmech.config.rlfr_loader import RlfrConfig
from rlmech.data.columns import Columns
from rlmech.data.sources import load_problems, read_records
from rlmech.errors import UserError
from rlmech.models.base_model import select_weight_kwargs
from rlmech.models.loading import read_model_config, resolve_absolute_name, resolve_model
from rlmech.models.runner import ModelRunner
from rlmech.rlfr.claims import Claim, Intervention, InterventionExample, Labeler, Response
from rlmech.rlfr.labelers.annotations import read_annotations
from rlmech.rlfr.labelers.fact_table import FactTable
from rlmech.rlfr.labelers.judge import Judge
from rlmech.rlfr.policy import InferencePolicy
from rlmech.rlfr.probes import MonitorMetadata
from rlmech.rlfr.records import PROBE_SPLITS, ClaimRecord, ResponseRecord, StageInputs, build_claim_record
from rlmech.rlfr.revision import pin_revision
from rlmech.rlfr.splits import Splits, build_table_examples, split_facts, split_prompts
from rlmech.rlfr.stages.cache import StageCache
from rlmech.signals import Entropy, Hidden, LogProb, validate_signals
from rlmech.storage.checkpoints import hash_weight_files
from rlmech.text.prompts import get_prompt_key
from rlmech.text.stop_strings import get_stop_strings
from rlmech.utils.hashing import hash_json


class RlfrContext:
    """Loads and splits the data of `config`. Models and the labeler are loaded on first use."""

    def __init__(self, config: RlfrConfig, dtype: str, args: GRPOConfig) -> None:
        self.config = config
        self.settings = config.rlfr
        self.dtype = dtype
        self.seed = args.seed
        self.directory = Path(config.trainer["output_dir"])
        self.model = resolve_absolute_name(resolve_model(config.model))
        self.stages = StageCache(self.directory, config)
        self._requested_kwargs = {"trust_remote_code": args.trust_remote_code} | (args.model_init_kwargs or {})
        self._policies: dict[str, InferencePolicy] = {}
        self._dataset_options = config.data.model_dump(include={"config", "split", "limit"})

        split_sizes = self.settings.prompts.model_dump()
        self.table, annotations = self._load_label_sources()
        self.annotated_splits = split_prompts(read_annotations(annotations), split_sizes) if annotations else None
        examples = config.data.examples
        if self.table:
            facts_per_prompt = self.settings.facts_per_prompt
            examples = examples or build_table_examples(self.table, facts_per_prompt, self.settings.table_examples)
            self.splits = split_facts(self.table, facts_per_prompt, split_sizes, examples)
        else:
            self.splits = self._load_prompt_splits(split_sizes)
        self.metadata = MonitorMetadata(
            system_prompt=config.data.system_prompt,
            instruction=config.data.instruction,
            examples=examples,
            chat_template_kwargs=args.chat_template_kwargs or {},
            stop_strings=get_stop_strings(args.generation_kwargs),
            responses=self.settings.responses,
            interventions=self.settings.interventions,
            monitor=self.settings.monitor,
        )

    def _load_label_sources(self) -> tuple[FactTable | None, AnnotationsConfig | None]:
        """Return the run's fact table and annotations source, which the columns of `data.source` determine."""
        data = self.config.data
        names = ["subject", "relation", "object", "spans", "annotations", *(data.columns or ())]
        columns = next(read_records(data.source, Columns(names, data.columns), **self._dataset_options)).columns
        table = FactTable.load(data.source, data.columns, **self._dataset_options) if "relation" in columns else None
        annotations = self.settings.annotations
        if not annotations and columns.keys() & {"spans", "annotations"}:
            annotations = AnnotationsConfig(source=data.source, columns=data.columns, **self._dataset_options)
        if table and (annotations or self.settings.judge):
            raise UserError(
                f"{data.source} is a fact table, which provides the labels. Remove `rlfr.judge` and `rlfr.annotations`."
            )
        if not (table or annotations or self.settings.judge):
            raise UserError(
                f"{data.source} is not a fact table (`subject`, `relation`, `object`), so its claims need a labeler. "
                "Set `rlfr.judge` or `rlfr.annotations`."
            )
        return table, annotations

    def _load_prompt_splits(self, split_sizes: dict[str, int]) -> Splits:
        data = self.config.data
        columns = {name: column for name, column in (data.columns or {}).items() if name in ("prompt", "messages")}
        records = []
        for row in load_problems(data.source, columns=columns, require_answer=False, **self._dataset_options):
            domain = next((str(value or "") for key, value in row.items() if key.lower() == "domain"), "")
            records.append(ResponseRecord(prompt=row["prompt"], domain=domain))
        if self.annotated_splits is None:
            return split_prompts(records, split_sizes)
        probe_prompts = {get_prompt_key(record) for split in PROBE_SPLITS for record in self.annotated_splits[split]}
        unseen_records = [record for record in records if get_prompt_key(record) not in probe_prompts]
        return split_prompts(unseen_records, {split: split_sizes[split] for split in ("test", "train")})

    @property
    def can_label_outcomes(self) -> bool:
        return bool(self.table or self.settings.judge)

    def validate_labeler(self) -> None:
        """Raise `UserError` unless the run can label new responses and interventions."""
        _ = self.labeler

    @cached_property
    def labeler(self) -> Labeler:
        if self.table:
            return self.table
        if self.settings.judge is None:
            raise UserError(
                "`rlfr.annotations` labels claims only. To label interventions and responses, set `rlfr.judge`."
            )
        return Judge(self.settings.judge, self.directory / "judge")

    @cached_property
    def commit(self) -> str | None:
        """The commit of a Hub model. Only the main rank may access it, since the first access records it."""
        return pin_revision(self.directory, self.model, self._requested_kwargs)

    @cached_property
    def weight_kwargs(self) -> dict[str, Any]:
        """The arguments of `from_pretrained` that select or change the frozen model's weights, with its commit."""
        kwargs = self._requested_kwargs | ({"revision": self.commit} if self.commit else {})
        revision = {"revision": kwargs["revision"]} if kwargs.get("revision") else {}
        return select_weight_kwargs(kwargs, read_model_config(self.model, **kwargs).config) | revision

    def get_init_kwargs(self, name: str) -> dict[str, Any]:
        """Return the `from_pretrained` arguments for `name`, without `weight_kwargs` for a saved policy."""
        if name == self.model:
            return self._requested_kwargs | self.weight_kwargs
        return {key: value for key, value in self._requested_kwargs.items() if key not in self.weight_kwargs}

    @cached_property
    def response_inputs(self) -> StageInputs:
        """The inputs that determine the base model's responses. Those that format 1 lacks are omitted unless set."""
        weights_hash = hash_weight_files(Path(self.model)) if Path(self.model).is_dir() else None
        prompt_hashes = {split: hash_json(records) for split, records in self.splits.items() if split != "train"}
        inputs = {"model": weights_hash or self.model, "dtype": self.dtype, "seed": self.seed, "prompts": prompt_hashes}
        inputs |= self.metadata.model_dump(include={"system_prompt", "instruction", "examples", "responses"})
        inputs |= self.metadata.model_dump(include={"chat_template_kwargs", "stop_strings"}, exclude_defaults=True)
        init_kwargs = self.config.trainer.get("model_init_kwargs") or {}
        if requested := {key: value for key, value in init_kwargs.items() if key in self.weight_kwargs}:
            inputs["model_init_kwargs"] = requested
        return inputs

    @cached_property
    def label_inputs(self) -> StageInputs:
        """The inputs that determine the labels of given responses."""
        judge = self.settings.judge
        return {
            "table": self.table.compute_hash() if self.table else None,
            "judge": {"model": judge.model, "options": judge.cache_key_options} if judge else None,
            "annotations": hash_json(self.annotated_splits),
        }

    def load_policy(self, name: str) -> InferencePolicy:
        """Return the policy `name`, with the base model as its scoring model. Only one policy is loaded at a time."""
        if name not in self._policies:
            self.release_policy()
            policy = InferencePolicy(name, self.dtype, self.metadata, self.get_init_kwargs(name), self.config.backend)
            policy.load_scoring_model(self.model, self.get_init_kwargs(self.model))
            validate_signals(policy.scoring_model, [*self.get_probe_signals(policy), LogProb(), Entropy()])
            self._policies[name] = policy
        return self._policies[name]

    def get_probe_signals(self, policy: InferencePolicy) -> list[Hidden]:
        """Return the hidden-state signals of `policy` at the relative depths `rlfr.probes.depths`."""
        num_layers = len(ModelRunner(policy.model).layers)
        return [Hidden(layer) for layer in sorted({round(depth * num_layers) for depth in self.settings.probes.depths})]

    def release_policy(self) -> None:
        self._policies.clear()

    def derive_seeds(self, purpose: str) -> range:
        """Return a sequence of seeds that depends only on the run's seed and `purpose`."""
        start = int(hash_json([self.seed, purpose])[:10], 16)
        return range(start, start + 2**40)

    def generate_responses(self, policy: InferencePolicy, splits: Sequence[str]) -> list[ResponseRecord]:
        """Sample a response to each prompt of `splits`. Every policy gets the same seeds, so responses are paired."""
        records = [record | {"pool": split} for split in splits for record in self.splits[split]]
        seeds = [seed for split in splits for seed in self.derive_seeds(split)[: len(self.splits[split])]]
        rollouts = policy.generate_responses([record["prompt"] for record in records], seeds)
        return [
            record | {"response": "".join(rollout.token_texts), "ids": rollout.ids, "truncated": rollout.truncated}
            for record, rollout in zip(records, rollouts, strict=True)
        ]

    def label_records(self, records: Sequence[ResponseRecord]) -> list[ResponseRecord]:
        """Return copies of `records` with their `claims`, and with `unlabelled` where labeling failed."""
        claim_lists = self.labeler.label_claims([Response(record, record["response"]) for record in records])
        labeled_records = []
        for record, claims in zip(records, claim_lists, strict=True):
            labeled = record | {"claims": list(map(build_claim_record, claims or ()))}
            if claims is None:
                labeled["unlabelled"] = True
            labeled_records.append(labeled)
        return labeled_records


def build_intervention_example(
    record: ResponseRecord, claim: ClaimRecord, intervention: Intervention
) -> InterventionExample:
    """Convert stored records to the input of `Labeler.label_outcomes`."""
    return InterventionExample(Response(record, record["response"]), Claim(**claim), intervention)
