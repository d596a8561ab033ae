import json
import re
import shutil
from collections import Counter

import pytest
import torch
from safetensors.torch import load_file

from rlmech.config.rlfr_loader import load_rlfr_config
from rlmech.errors import UserError
from rlmech.probes import Probe
from rlmech.rlfr.claims import Response
from rlmech.rlfr.labelers.fact_table import FactTable
from rlmech.rlfr.pipeline import describe_rlfr_config
from rlmech.rlfr.stages.cache import read_rows
from tests.helpers.mock_judge import judge_toy_facts
from tests.helpers.toy_fact_model import TRUE_ANSWERS, build_rlfr_overrides, get_stage_mtimes, run_quickstart


def load_adapter_weights(directory):
    return torch.cat([weight.flatten() for weight in load_file(directory / "adapter_model.safetensors").values()])


def test_summary_reduction_matches_counts_from_saved_responses(completed_rlfr_directory, toy_fact_model):
    table = FactTable.load(str(toy_fact_model / "facts.jsonl"))
    labels = {}
    flagged_claims = []
    for system in ("base", "trained", "monitored"):
        labels[system] = Counter()
        for row in read_rows(completed_rlfr_directory / f"eval/{system}.jsonl"):
            (claims,) = table.label_claims([Response(row, row["response"])])
            labels[system].update(claim.label for claim in claims)
            flagged_claims += [
                (claim, flag)
                for claim in claims
                for flag in row.get("flags", ())
                if flag["start"] < claim.end and claim.start < flag["end"]
            ]
    # A retraction or a true correction removes a false claim. A retraction or a false correction removes a true one.
    removed_count = 0
    for claim, flag in flagged_claims:
        true_statement = f"The {claim.domain} of {claim.subject} is {TRUE_ANSWERS[claim.domain]}"
        is_true_correction = flag["action"] == "correct" and true_statement in flag["text"]
        if claim.label == "Not Supported":
            removed_count += flag["action"] == "retract" or is_true_correction
        elif claim.label == "Supported":
            removed_count -= flag["action"] in ("retract", "correct") and not is_true_correction
    base_count, trained_count, monitored_count = (counts["Not Supported"] for counts in labels.values())

    reduction = json.loads((completed_rlfr_directory / "summary.json").read_text())["reduction"]

    assert removed_count != 0
    assert reduction["policy"] == pytest.approx(1 - trained_count / base_count)
    assert reduction["direct"] == pytest.approx(removed_count / base_count)
    assert reduction["overall"] == pytest.approx(1 - (monitored_count - removed_count) / base_count)


def test_run_writes_summary_report_adapter_and_log(completed_rlfr_directory):
    summary = json.loads((completed_rlfr_directory / "summary.json").read_text())
    assert summary["true_claims_kept"] > 0.5
    assert all(summary["probes"][name]["auc"] > 0.88 for name in ("localization", "classification", "retraction"))
    assert summary["by_domain"].keys() == TRUE_ANSWERS.keys()
    assert {"RLFR", "Without RL", "Retract every flagged claim"} < summary["systems"].keys()
    assert "Retract every flagged claim" in (completed_rlfr_directory / "report.html").read_text()
    assert (
        load_adapter_weights(completed_rlfr_directory / "train/final").shape
        == load_adapter_weights(completed_rlfr_directory / "warmup").shape
    )
    assert not torch.equal(
        load_adapter_weights(completed_rlfr_directory / "train/final"),
        load_adapter_weights(completed_rlfr_directory / "warmup"),
    )
    log = (completed_rlfr_directory / "rlfr.log").read_text()
    assert log.count("Stage: responses\n") == log.count("Stage: eval-monitored\n") == 1


def test_rerun_skips_completed_stages_and_rejects_probe_changes_after_training(
    toy_fact_model, completed_rlfr_directory
):
    before = get_stage_mtimes(completed_rlfr_directory)
    summary = (completed_rlfr_directory / "summary.json").read_text()
    assert run_quickstart(toy_fact_model, completed_rlfr_directory) == json.loads(summary)
    run_quickstart(toy_fact_model, completed_rlfr_directory, stage="label")
    with pytest.raises(UserError, match=r"probes\.size was 16, now 32"):
        run_quickstart(toy_fact_model, completed_rlfr_directory, "rlfr.probes.size=32")
    assert (get_stage_mtimes(completed_rlfr_directory), (completed_rlfr_directory / "summary.json").read_text()) == (
        before,
        summary,
    )


def test_changed_setting_reruns_only_dependent_stages(toy_fact_model, untrained_directory):
    before = get_stage_mtimes(untrained_directory)
    run_quickstart(toy_fact_model, untrained_directory, "rlfr.probes.threshold=0.7", stage="fit")
    assert {name for name, mtime in get_stage_mtimes(untrained_directory).items() if mtime != before[name]} == {
        "claim-probes.json",
        "reward-probes.json",
    }
    assert Probe.load(untrained_directory / "probes/classification").metadata.threshold == 0.7
    with pytest.raises(UserError, match="no trained policy"):
        run_quickstart(toy_fact_model, untrained_directory, stage="eval")


def test_training_uses_no_labels_and_resumes_exactly(toy_fact_model, untrained_directory, tmp_path, monkeypatch):
    for method in ("_find_claims", "_label_outcome"):
        monkeypatch.setattr(FactTable, method, lambda *_: pytest.fail("training used the fact table"))
    resumed_directory = shutil.copytree(untrained_directory, tmp_path / "stopped")
    settings = [
        "trainer.lr_scheduler_type=constant",
        "trainer.beta=0.02",
        "rlfr.reward={balanced: false, initial_lambda: 0.9, retraction_target: 1, lambda_gain: 0.1}",
    ]
    probes = {path: path.read_bytes() for path in untrained_directory.glob("probes/*/*")}
    for directory, steps in [(untrained_directory, 4), (resumed_directory, 2), (resumed_directory, 4)]:
        run_quickstart(toy_fact_model, directory, *settings, f"trainer.max_steps={steps}", stage="train")
    lambdas = [
        [row["rewards/intervention/lambda"] for row in read_rows(directory / "train/metrics.jsonl")]
        for directory in (untrained_directory, resumed_directory)
    ]
    assert lambdas[0] == lambdas[1]
    assert 0 < lambdas[0][2] < 0.9
    initial_kl = read_rows(untrained_directory / "train/metrics.jsonl")[0]["kl"]
    assert initial_kl == pytest.approx(0, abs=1e-6)  # the reference is the warmed-up policy
    torch.testing.assert_close(
        load_adapter_weights(resumed_directory / "train/final"),
        load_adapter_weights(untrained_directory / "train/final"),
    )
    assert probes == {path: path.read_bytes() for path in probes}
    probe_subjects = {
        subject for row in read_rows(untrained_directory / "labels/claims.jsonl") for subject, _ in row["facts"]
    }
    rows = read_rows(untrained_directory / "labels/train.jsonl")
    assert all(
        row.keys() == {"prompt", "asked"} and probe_subjects.isdisjoint(re.findall(r"\w+", row["prompt"]))
        for row in rows
    )


def test_training_leaves_weights_unchanged_without_flagged_claims(
    toy_fact_model, untrained_directory, monkeypatch, capfd
):
    monkeypatch.setattr("rlmech.probes.claims.ClaimProbes.find_claims", lambda *_: [])
    run_quickstart(toy_fact_model, untrained_directory, "trainer.beta=0.1", stage="train")
    assert torch.equal(
        load_adapter_weights(untrained_directory / "train/final"), load_adapter_weights(untrained_directory / "warmup")
    )
    assert [row["rlfr/padding_share"] for row in read_rows(untrained_directory / "train/metrics.jsonl")] == [1, 1]


def test_groups_start_with_declared_actions_and_action_rates_exclude_them(toy_fact_model, untrained_directory):
    settings = "rlfr.reward={declared: [maintain, maintain, maintain], maintain: 0.5, balanced: false}"
    run_quickstart(toy_fact_model, untrained_directory, settings, "trainer.max_steps=1", stage="train")
    (rollouts,) = map(read_rows, untrained_directory.glob("train/rollouts/*"))
    maintains = [row["response"].startswith("Maintain:") for row in rollouts]
    assert all(maintains[:3] + maintains[4:7])
    assert (
        read_rows(untrained_directory / "train/metrics.jsonl")[0]["rewards/intervention/maintain_share"]
        <= sum(maintains[3::4]) / 2
    )


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("rlfr.reward.declared=[correct]", "needs both"),
        ("trainer.num_generations=2", "must be shorter than"),
        ("trainer.generation_kwargs={top_k: 5}", "generation engine"),
    ],
)
def test_declared_actions_are_rejected_with_incompatible_settings(toy_fact_model, tmp_path, setting, message):
    with pytest.raises(UserError, match=message):
        run_quickstart(toy_fact_model, tmp_path / "run", setting)
    assert not (tmp_path / "run").exists()


def write_prompt_dataset(completed_rlfr_directory, path, **columns):
    rows = read_rows(completed_rlfr_directory / "labels/claims.jsonl")
    lines = [
        {"Question": row["prompt"], "Domain": "towns"} | {name: get_value(row) for name, get_value in columns.items()}
        for row in rows
    ]
    path.write_text("".join(json.dumps(line) + "\n" for line in lines))
    return f"data.source={path}"


def test_judge_labels_open_prompts_and_run_resumes_after_connection_error(
    toy_fact_model, completed_rlfr_directory, tmp_path, server, unused_port, monkeypatch
):
    monkeypatch.setenv("RLMECH_API_KEY", "dummy-key-123")
    output_directory = tmp_path / "run"
    source = write_prompt_dataset(completed_rlfr_directory, tmp_path / "prompts.jsonl")
    server.reply = judge_toy_facts
    overrides = [source, "rlfr.warmup=null", "rlfr.test.controls=false", "trainer.max_steps=1"]
    overrides.append("rlfr.probes.network=attention")
    with pytest.raises(UserError, match="need a labeler"):
        run_quickstart(toy_fact_model, output_directory, *overrides)
    with pytest.raises(UserError, match="cannot be reached"):
        run_quickstart(
            toy_fact_model,
            output_directory,
            *overrides,
            f"rlfr.judge={{url: 'http://127.0.0.1:{unused_port}', model: judge, retries: 0}}",
        )
    mtimes_after_failure = get_stage_mtimes(output_directory)
    monkeypatch.setenv("JUDGE_TENANT", "dummy-tenant")
    overrides += ["rlfr.judge.options.tenant=${oc.env:JUDGE_TENANT}", "rlfr.judge.options.auth=dummy-auth"]
    url = server.url.replace("//", "//me:dummy-password@")
    summary = run_quickstart(toy_fact_model, output_directory, *overrides, f"rlfr.judge={{url: '{url}', model: judge}}")
    assert mtimes_after_failure == {"responses.json": get_stage_mtimes(output_directory)["responses.json"]}
    assert summary["probes"]["classification"]["auc"] > 0.88
    assert list(summary["by_domain"]) == ["towns"]
    assert not any(b"dummy-" in path.read_bytes() for path in output_directory.rglob("*") if path.is_file())
    assert server.requests[-1]["tenant"] == "dummy-tenant"
    monkeypatch.setenv("JUDGE_TENANT", "dummy-other")
    with pytest.raises(UserError, match=r"options\.tenant was .*JUDGE_TENANT"):
        run_quickstart(toy_fact_model, output_directory, *overrides, f"rlfr.judge={{url: '{url}', model: judge}}")


def test_annotations_fit_the_claim_probes(toy_fact_model, completed_rlfr_directory, tmp_path):
    def fit_on_annotations(name, spans):
        source = write_prompt_dataset(
            completed_rlfr_directory, tmp_path / f"{name}.jsonl", response=lambda row: row["response"], spans=spans
        )
        return run_quickstart(toy_fact_model, tmp_path / name, source, stage="fit")

    summary = fit_on_annotations(
        "good", lambda row: [claim | {"label": claim["label"].upper()} for claim in row["claims"]]
    )
    assert summary["probes"]["classification"]["auc"] > 0.88
    with pytest.raises(UserError, match="Both classes are required"):
        fit_on_annotations(
            "wrong-only", lambda row: [claim for claim in row["claims"] if claim["label"] == "Not Supported"]
        )
    assert (tmp_path / "wrong-only/activations/claims/index.json").exists()
    with pytest.raises(UserError, match="line 1: a span runs from 3 to 999"):
        fit_on_annotations("long", lambda row: [{"start": 3, "end": 999, "label": "Supported"}])


def test_invalid_configs_are_rejected_before_any_stage(toy_fact_model, tmp_path):
    for override, message in [
        ("rlfr.probes.sise=3", "Did you mean 'size'"),
        ("lora=null", "Set `lora`"),
        ("trainer.temperature=0.5", "rlfr.interventions.temperature"),
        ("trainer.loss_type=ppo", "cannot be 'ppo'"),
    ]:
        with pytest.raises(UserError, match=message):
            run_quickstart(toy_fact_model, tmp_path / "run", override)
    assert not (tmp_path / "run").exists()
    (tmp_path / "notes.txt").write_text("unrelated")
    with pytest.raises(UserError, match="not an RLFR run"):
        run_quickstart(toy_fact_model, tmp_path)
    judge = "rlfr.judge={url: 'http://me:dummy-password@localhost', model: m}"
    description = describe_rlfr_config(
        load_rlfr_config("rlfr-quickstart", [*build_rlfr_overrides(toy_fact_model, tmp_path), judge])
    )
    assert "loss_type: cispo" in description
    assert "dummy-password" not in description
