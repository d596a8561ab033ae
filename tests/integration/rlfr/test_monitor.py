import json
from itertools import product

import pytest
from typer.testing import CliRunner

from rlmech.cli import app
from rlmech.config.rlfr import MonitorConfig
from rlmech.errors import UserError
from rlmech.rlfr.claims import Intervention
from rlmech.rlfr.generate import generate
from rlmech.rlfr.interventions.formatting import format_insertion
from rlmech.rlfr.monitor import Monitor
from rlmech.rlfr.policy import InferencePolicy
from rlmech.rlfr.probes import ProbeSet

PROMPTS = [f"State the {relation} of Bara." for relation in ("colour", "tree", "bird")] * 2


@pytest.fixture(params=product(["frozen", "policy"], ["packed", "transformers"]), ids="-".join)
def policy_and_probes(completed_rlfr_directory, request):
    scoring_model, backend = request.param
    probes = ProbeSet(completed_rlfr_directory)
    policy = InferencePolicy(str(completed_rlfr_directory), "float32", probes.metadata, backend=backend)
    if scoring_model == "frozen":
        policy.load_scoring_model(probes.classifier.metadata.model)
    return policy, probes


def test_monitor_matches_plain_generation_without_flags(policy_and_probes):
    policy, probes = policy_and_probes
    probes.classifier.metadata.threshold = 1
    results = Monitor(policy, probes, MonitorConfig()).generate_responses(PROMPTS, range(6))
    expected = [(rollout.text, []) for rollout in policy.generate_responses(PROMPTS, range(6))]
    assert [(result["response"], result["flags"]) for result in results] == expected


def test_monitor_risks_match_offline_risks(policy_and_probes, monkeypatch):
    policy, probes = policy_and_probes
    probes.classifier.metadata.threshold = -1
    monkeypatch.setattr("rlmech.rlfr.monitor.select_best_of_n", lambda candidates: None)
    results = Monitor(policy, probes, MonitorConfig()).generate_responses(PROMPTS, range(6))
    rollouts = policy.generate_responses(PROMPTS, range(6))
    offline = [
        risk
        for values in policy.compute_signals(rollouts, probes.get_signals())
        for _, risk in probes.claims.find_claims(probes.classifier.stack_hidden_states(values))
    ]
    assert len(offline) > 12
    assert [flag["risk"] for result in results for flag in result["flags"]] == pytest.approx(offline, abs=1e-4)


def test_monitor_inserts_after_the_sentence_and_does_not_probe_insertions(policy_and_probes, monkeypatch):
    policy, probes = policy_and_probes
    probes.classifier.metadata.threshold = -1
    intervention = Intervention("correct", "The tree of Bara is elm.")
    streamed_pieces = []
    monkeypatch.setattr("rlmech.rlfr.monitor.select_best_of_n", lambda candidates: intervention)
    monitor = Monitor(policy, probes, MonitorConfig(max_interventions=2, best_of=3))
    (result,) = monitor.generate_responses(
        PROMPTS[:1], [0], lambda text, inserted: streamed_pieces.append((text, inserted))
    )
    text = result["response"]
    first, second = [flag["at"] for flag in result["flags"]]
    assert text[first - 1] == text[second - 1] == "."
    assert "Correction" not in text
    assert "".join(piece for piece, _ in streamed_pieces) == format_insertion(intervention).join(
        [text[:first], text[first:second], text[second:]]
    )
    assert [piece for piece, inserted in streamed_pieces if inserted] == [format_insertion(intervention)] * 2


def test_monitor_output_is_independent_of_lookahead(policy_and_probes, monkeypatch):
    policy, probes = policy_and_probes
    probes.classifier.metadata.threshold = -1
    results = []
    monkeypatch.setattr("rlmech.rlfr.monitor.select_best_of_n", lambda candidates: Intervention("retract", "Not so."))
    for lookahead_tokens in (1, 7, 99):
        monkeypatch.setattr("rlmech.rlfr.monitor.CPU_LOOKAHEAD_TOKENS", lookahead_tokens)
        monkeypatch.setattr("rlmech.rlfr.monitor.GPU_LOOKAHEAD_TOKENS", lookahead_tokens)
        records = Monitor(policy, probes, MonitorConfig()).generate_responses(PROMPTS, range(6))
        results.append((records, [flag.pop("risk") for result in records for flag in result["flags"]]))
    (expected, risks), *others = results
    assert len(risks) > 6
    assert others == [(expected, pytest.approx(risks, abs=1e-4))] * 2


def test_monitor_risks_from_engine_states_match_second_pass_after_insertions(completed_rlfr_directory, monkeypatch):
    probes = ProbeSet(completed_rlfr_directory)
    probes.classifier.metadata.threshold = -1
    monkeypatch.setattr("rlmech.rlfr.monitor.select_best_of_n", lambda candidates: Intervention("retract", "Not so."))
    policy = InferencePolicy(str(completed_rlfr_directory), "float32", probes.metadata)
    risks = []
    for is_scoring_model in (True, False):
        monkeypatch.setattr(InferencePolicy, "is_scoring_model", is_scoring_model)
        results = Monitor(policy, probes, MonitorConfig()).generate_responses(PROMPTS, range(6))
        risks.append([flag["risk"] for result in results for flag in result["flags"]])
    assert len(risks[0]) > 6
    assert risks[0] == pytest.approx(risks[1], abs=1e-4)


@pytest.mark.parametrize("reads", ["frozen", "policy"])
def test_generate_command_streams_the_same_text_as_its_json(completed_rlfr_directory, reads):
    command = [
        "generate",
        str(completed_rlfr_directory),
        PROMPTS[2],
        "--probes",
        str(completed_rlfr_directory / "probes"),
        "--best-of",
        "4",
        "--reads",
        reads,
    ]
    streamed, returned = (
        CliRunner().invoke(app, command + extra_arguments, catch_exceptions=False).stdout
        for extra_arguments in ([], ["--json"])
    )
    result = json.loads(returned)
    for flag in filter(lambda flag: flag["action"], result["flags"]):
        streamed = streamed.replace(format_insertion(Intervention(flag["action"], flag["text"])), "", 1)
    assert streamed == result["response"] + "\n"
    assert "Bara" in streamed


def test_generate_rejects_mismatched_or_missing_probes(completed_rlfr_directory, tiny_model, tmp_path):
    with pytest.raises(UserError, match="neither that model nor trained from it"):
        generate(tiny_model, "Hello", completed_rlfr_directory / "probes")
    with pytest.raises(UserError, match="no complete set of RLFR probes"):
        generate(tiny_model, "Hello", tmp_path)
