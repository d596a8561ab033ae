import os
import sys

from rlmech import load_config, train
from rlmech.training.generation import RolloutGenerator
from tests.helpers.launcher import launch_ranks
from tests.helpers.run_factory import read_jsonl
from tests.helpers.tool_runs import save_tool_model, write_tool_run_inputs

TOOL_CALL = '<tool_call>\n{"name": "multiply", "arguments": {"a": 6, "b": 7}}\n</tool_call>'


def train_with_tool_calls_on_rank_0(directory):
    def generate_scripted_turns(self, prompt_ids, *_):
        first_turn = TOOL_CALL if os.environ["RANK"] == "0" else "\\boxed{1}"
        texts = self.tokenizer.batch_decode(prompt_ids)
        turns = ["\\boxed{42}" if "<tool_response>" in text else first_turn for text in texts]
        return [self.tokenizer.encode(f"{turn}<|im_end|>", add_special_tokens=False) for turn in turns]

    os.chdir(directory)
    RolloutGenerator._generate_with_engine = generate_scripted_turns
    summary = train(load_config("config.yaml", ["tools=[run_tools:multiply]", "data.holdout=3"]))
    return summary["holdout"]["problems"], summary["holdout"]["after"], len(sys.modules["run_tools"].calls)


def test_train_runs_tools_when_ranks_generate_different_numbers_of_turns(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_tool_run_inputs(save_tool_model(tmp_path / "model"))

    assert launch_ranks("ddp", train_with_tool_calls_on_rank_0, tmp_path) == [(3, 2 / 3, 6), (3, 2 / 3, 0)]
    rollouts = read_jsonl(tmp_path / "run/rollouts/step-000001.jsonl")
    assert [rollout["rewards"]["accuracy"] for rollout in rollouts] == [1, 1, 0, 0]
