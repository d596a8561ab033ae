"""A tiny model whose chat template supports tools, and the input files of a run that uses them."""

from pathlib import Path

import yaml
from trl.chat_template_utils import qwen2_5_chat_template

from tests.helpers.tiny_models import build_model, build_tokenizer

TOOLS_MODULE = '''
from rlmech.rewards import Reward

calls = []
masks = []


def multiply(a: int, b: int) -> int:
    """Multiply two integers.

    Args:
        a: The first factor.
        b: The second factor.
    """
    calls.append((a, b))
    return a * b


def undocumented(a):
    return a


class Calculator:
    def reset(self, answer, **row):
        self.answer, self.product = answer, None
        return " Use the calculator."

    def multiply(self, a: int, b: int) -> int:
        """Multiply two integers.

        Args:
            a: The first factor.
            b: The second factor.
        """
        self.product = multiply(a, b)
        return self.product

    def get_reward(self):
        return float(str(self.product) == self.answer)


class ToolText(Reward):
    def score(self, rollout, reading):
        ids = [token for token, is_policy in zip(rollout.ids, rollout.policy_mask) if not is_policy]
        masks.append(rollout.tokenizer.decode(ids))
        return 0.0


def count_tool_tokens(env_mask, **kwargs):
    return [float(mask.count(False)) for mask in env_mask]


def generate_fixed_turns(prompts, trainer):
    tokenizer = trainer.processing_class
    policy_ids = tokenizer.encode("\\\\boxed{42}<|im_end|>", add_special_tokens=False)
    environment_ids = tokenizer.encode("\\\\boxed{0}", add_special_tokens=False)
    count = len(prompts)
    return {
        "prompt_ids": [[10, 11]] * count,
        "completion_ids": [policy_ids + environment_ids] * count,
        "logprobs": None,
        "env_mask": [[1] * len(policy_ids) + [0] * len(environment_ids)] * count,
    }
'''


def save_tool_model(path):
    tokenizer = build_tokenizer(qwen2_5_chat_template)
    tokenizer.add_special_tokens({"eos_token": "<|im_end|>", "additional_special_tokens": ["<|im_start|>"]})
    tokenizer.save_pretrained(path)
    options = {"vocab_size": len(tokenizer), "eos_token_id": tokenizer.eos_token_id, "max_position_embeddings": 2048}
    build_model(num_hidden_layers=2, **options).save_pretrained(path)
    return str(path)


def write_tool_run_inputs(tool_model):
    """Write run_tools.py, problems.csv and config.yaml into the working directory."""
    Path("run_tools.py").write_text(TOOLS_MODULE)
    Path("problems.csv").write_text("prompt,answer\n" + "".join(f"Task {index}: 6 times 7?,42\n" for index in range(6)))
    trainer = {"max_steps": 1, "per_device_train_batch_size": 2, "num_generations": 2, "learning_rate": 0.01}
    config = {
        "model": tool_model,
        "lora": {"r": 2},
        "data": {"source": "problems.csv", "holdout": 2},
        "rewards": [{"type": "accuracy"}],
        "trainer": trainer | {"output_dir": "run", "max_completion_length": 256, "lr_scheduler_type": "constant"},
    }
    Path("config.yaml").write_text(yaml.safe_dump(config))
