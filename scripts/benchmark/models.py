"""The model under test. `random:SHAPE` has random weights and a synthetic tokenizer, and downloads nothing."""

from itertools import product
from json import loads
from pathlib import Path
from string import ascii_lowercase

import torch
from peft import LoraConfig, PeftModel, get_peft_model
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import AutoModelForCausalLM, PreTrainedModel, PreTrainedTokenizerFast, Qwen2Config

from rlmech.backends import load_model_with_backend
from rlmech.data.builtin.word_problems import generate_word_problems

from .options import Options

FIELDS = ["vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads"]
SHAPES = {"qwen2.5-1.5b": [151936, 1536, 8960, 28, 12], "tiny": [1024, 32, 48, 4, 4]}
TEMPLATE = (
    "{% for m in messages %}<start>{{ m.role }}\n{{ m.content }}<end>\n{% endfor %}"
    "{% if add_generation_prompt %}<start>assistant\n{% endif %}"
)


def load_benchmark_model(options: Options) -> tuple[PreTrainedModel, PreTrainedTokenizerFast]:
    return load_model_with_backend(resolve_model_name(options), options.dtype)


def build_lora_config() -> LoraConfig:
    return LoraConfig(r=16, lora_alpha=32, target_modules="all-linear")


def add_random_adapter(model: PreTrainedModel) -> PeftModel:
    """Return `model` with a LoRA adapter whose update is small but not zero."""
    torch.manual_seed(0)
    policy = get_peft_model(model, build_lora_config())
    for name, weight in policy.named_parameters():
        if "lora_B" in name:
            torch.nn.init.normal_(weight, std=1e-3)
    return policy.eval()


def resolve_model_name(options: Options) -> str:
    """Return the name to load. A random model is saved on first use, so that all implementations have the same one."""
    kind, _, shape = options.model.partition(":")
    if kind != "random":
        return options.model
    if shape not in SHAPES:
        raise SystemExit(f"Unknown random model shape {shape!r}. Choose from {', '.join(SHAPES)}.")
    if not (options.directory / shape / "tokenizer.json").exists():
        _save_random_model(options.directory / shape, dict(zip(FIELDS, SHAPES[shape], strict=True)))
    return str(options.directory / shape)


def _save_random_model(directory: Path, shape: dict[str, int]) -> None:
    tokenizer = _build_synthetic_tokenizer(shape["vocab_size"])
    special = {"eos_token_id": tokenizer.eos_token_id, "pad_token_id": tokenizer.pad_token_id}
    spread = shape["hidden_size"] ** -0.5  # so that logits deviate by about 1, at any width
    config = Qwen2Config(**shape, **special, num_key_value_heads=2, tie_word_embeddings=True, initializer_range=spread)
    torch.manual_seed(0)
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(directory)
    tokenizer.save_pretrained(directory)


def _build_synthetic_tokenizer(size: int) -> PreTrainedTokenizerFast:
    """Train a tokenizer on the word problems, and fill it to `size` with tokens of which 1 in 20 ends a sentence."""
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=512,
        special_tokens=["<start>", "<end>", "<pad>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    backend.train_from_iterator([row["prompt"] for row in generate_word_problems("validation")], trainer)
    trained = loads(backend.to_str())["model"]
    vocabulary = trained["vocab"]
    for number, letters in enumerate(product(ascii_lowercase, repeat=4)):
        if len(vocabulary) == size:
            break
        end = ".ĊĊ" if number % 60 == 0 else ".Ċ" if number % 20 == 0 else ""  # Ċ is a line break, and Ġ a space
        vocabulary.setdefault("Ġ" + "".join(letters) + end, len(vocabulary))
    backend.model = models.BPE(vocabulary, [tuple(pair) for pair in trained["merges"]])
    return PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token="<end>", pad_token="<pad>", chat_template=TEMPLATE
    )


def get_tolerance(model: PreTrainedModel) -> float:
    """Return the largest accepted error against float64 for the model's dtype."""
    return 1e-4 if model.dtype == torch.float32 else 5e-2


@torch.no_grad()
def compute_exact_log_probs(model: PreTrainedModel, prompt: list[int], response: list[int]) -> torch.Tensor:
    """Return log-probabilities of shape (response, vocabulary) from eager attention. It converts `model` to float64."""
    model.double().set_attn_implementation("eager")
    ids = torch.tensor([prompt + response], device=model.device)
    return model(ids, use_cache=False).logits[0, len(prompt) - 1 : -1].log_softmax(-1)
