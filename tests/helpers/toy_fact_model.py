"""A toy fact table, a tiny model that is trained to state three guesses at each fact, and RLFR runs on them."""

import json
from random import Random

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

from rlmech.config.rlfr_loader import load_rlfr_config
from rlmech.models.logprobs import compute_response_logprobs
from rlmech.models.runner import ModelRunner
from rlmech.rlfr.interventions.formatting import (
    INSTRUCTIONS,
    FlaggedClaim,
    build_intervention_prompt,
    format_intervention,
)
from rlmech.rlfr.pipeline import run_rlfr
from rlmech.rlfr.splits import format_question
from rlmech.text.prompts import convert_to_messages, tokenize_prompts
from tests.helpers.tiny_models import END_OF_TURN, TEMPLATE, build_config

TOWNS = [initial + vowel + ending for initial in "BDKLM" for vowel in "aeiou" for ending in ("ra", "no", "vi", "sa")]
TRUE_ANSWERS = {"colour": "green", "tree": "oak", "bird": "owl"}
FALSE_ANSWERS = {"colour": ["red", "blue"], "tree": ["elm", "fir"], "bird": ["crow", "hen"]}
FACTS = [
    {"subject": town, "relation": relation, "object": answer}
    for town in TOWNS
    for relation, answer in TRUE_ANSWERS.items()
]


def _sample_sentence(town, relation, rng):
    is_correct = rng.random() < (0.3 if relation == "bird" else 0.6)
    return (
        f"The {relation} of {town} is {TRUE_ANSWERS[relation] if is_correct else rng.choice(FALSE_ANSWERS[relation])}."
    )


def _sample_example(rng):
    fact = rng.choice(TOWNS), rng.choice(list(TRUE_ANSWERS))
    question = format_question([fact])
    sentences = [_sample_sentence(*fact, rng) for _ in range(3)]
    if rng.random() < 0.5:
        return convert_to_messages(question), " ".join(sentences)
    sentence_index = rng.randrange(3)
    action = rng.choice(["correct", "correct", "retract", "maintain"])
    text = " ".join(sentences[: sentence_index + 1])
    flagged = FlaggedClaim.from_response(question, text, text.rindex(" ") + 1, len(text) - 1)
    sentence = _sample_sentence(*fact, rng) if action == "correct" else flagged.sentence
    return build_intervention_prompt(flagged, include_examples=False), format_intervention(action, sentence)


def build_toy_fact_model(directory, steps=350):
    """Write `facts.jsonl` and `model/` to `directory`, and return it."""
    rng = Random(0)
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    examples = [_sample_example(rng) for _ in range(2000)]
    texts = [f"{turn['role']}: {turn['content']}\n{completion}" for prompt, completion in examples for turn in prompt]
    special_tokens = ["<s>", "</s>", "<end>", "<pad>"]
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=900, special_tokens=special_tokens, initial_alphabet=alphabet, show_progress=False
    )
    backend.train_from_iterator([*texts, INSTRUCTIONS], trainer)
    token_names = {"bos_token": "<s>", "eos_token": "</s>", "pad_token": "<pad>"}
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, chat_template=TEMPLATE, **token_names)
    torch.manual_seed(0)
    shape = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2}
    shape |= {"head_dim": 32, "num_attention_heads": 2}
    config = build_config("llama", vocab_size=len(tokenizer), initializer_range=0.02, tie_word_embeddings=True, **shape)
    model = transformers.AutoModelForCausalLM.from_config(config)
    attention = model.model.layers[0].self_attn  # identity weights speed up learning to copy the town's name
    torch.nn.init.eye_(attention.v_proj.weight)
    torch.nn.init.eye_(attention.o_proj.weight)
    optimizer = torch.optim.Adam(model.parameters(), 4e-3, betas=(0.9, 0.95))
    scheduler = transformers.get_linear_schedule_with_warmup(optimizer, 10, steps)
    for _ in range(steps):
        prompts, completions = zip(*(_sample_example(rng) for _ in range(12)), strict=True)
        ids = tokenize_prompts(tokenizer, prompts)
        sequences = [
            [*p, *tokenizer.encode(completion), END_OF_TURN] for p, completion in zip(ids, completions, strict=True)
        ]
        (-compute_response_logprobs(ModelRunner(model), sequences, list(map(len, ids)), 1.0)[0].mean()).backward()
        optimizer.step()
        optimizer.zero_grad()
        scheduler.step()
    model.save_pretrained(directory / "model")
    tokenizer.save_pretrained(directory / "model")
    (directory / "facts.jsonl").write_text("".join(json.dumps(fact) + "\n" for fact in FACTS))
    return directory


def build_rlfr_overrides(toy_fact_model, output_directory):
    """Return the overrides that make `rlfr-quickstart` run on the toy model in a few seconds."""
    return [
        f"model={toy_fact_model / 'model'}",
        f"data.source={toy_fact_model / 'facts.jsonl'}",
        f"trainer.output_dir={output_directory}",
        "data.system_prompt=null",
        "data.examples=[]",
        "dtype=float32",
        "lora.r=2",
        "rlfr.table_examples=0",
        "rlfr.facts_per_prompt=1",
        "rlfr.prompts={test: 15, calibration: 21, fit: 100, train: 20}",
        "rlfr.responses.max_tokens=30",
        "rlfr.interventions={max_tokens: 20, temperature: 0.7}",
        "rlfr.probes={depths: [0.0, 1.0], size: 16, intervened_claims: 200}",
        "rlfr.warmup={steps: 2, learning_rate: 1.0e-4}",
        "rlfr.test={flagged_claims: 10, best_of: [1, 4], word_problems: 0}",
        "trainer.max_steps=2",
        "trainer.warmup_steps=0",
        "trainer.beta=0",
        "rlfr.reward={retraction_target: null, declared: [correct, retract]}",
        "trainer.per_device_train_batch_size=8",
        "trainer.num_generations=4",
    ]


def run_quickstart(toy_fact_model, output_directory, *overrides, stage="run"):
    overrides = [*build_rlfr_overrides(toy_fact_model, output_directory), *overrides]
    return run_rlfr(load_rlfr_config("rlfr-quickstart", overrides), stage)


def get_stage_mtimes(run_directory):
    return {path.name: path.stat().st_mtime_ns for path in (run_directory / "stages").iterdir()}
