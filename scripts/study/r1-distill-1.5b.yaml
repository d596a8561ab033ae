# The same study on the 1.5B recipes. It needs GPUs, and has not been run. See docs/results.md.
# For Qwen2.5: recipe=grpo-qwen2.5-1.5b arms.grpo-r.recipe=grpo-r-qwen2.5-1.5b eval.max_tokens=7680
recipe: grpo-r1-distill-1.5b
train:
  trainer: {save_total_limit: 1}

problems: {source: open-r1/OpenR1-Math-220k, config: default, split: train, limit: 2000}  # as in the recipe
validation: {source: open-r1/OpenR1-Math-220k, config: default, split: train, skip: 2000, limit: 500}
tests:
  held-out: {source: open-r1/OpenR1-Math-220k, config: default, split: train, skip: 2500, limit: 500}
  math500: {benchmark: math500}
  aime2024: {benchmark: aime2024}
  svamp: {source: null}  # give the file as tests.svamp.source=FILE

seeds: 5
arms:
  grpo: {}
  grpo-r:
    recipe: grpo-r-r1-distill-1.5b
    train:
      rewards:
        reasoning_score: {scale: null, threshold: null}  # measured, since the recipe's are in reverse_kl's units
    candidates:
      reasoning_score:
        weight: [0.3, 0.1]
        divergence: [reverse_kl, jsd]
        layers: [[14, 16, 18, 20, 22, 24, 26], [20, 22, 24, 26]]
        overthinking: [zero, cap]
    audit: 64
  shuffled:
    like: grpo-r
    train: {rewards: {reasoning_score: {type: "scripts.study.control:ShuffledScore"}}}
  probe:
    train: {rewards: {probe: {type: probe, direction: penalize}}}
    candidates:
      probe: {weight: [1.0, 0.3]}
    audit: 64
probe: {problems: 256, samples: 2}

target: 0.5
window: 50
