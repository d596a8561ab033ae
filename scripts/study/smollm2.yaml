# GRPO, GRPO-R, a shuffled control and the probe reward on SmolLM2-135M, sized for a CPU. See docs/results.md.
recipe: quickstart
train:
  trainer:
    max_steps: 16
    num_generations: 8
    learning_rate: 5.0e-4
    save_strategy: "no"  # an interrupted run restarts

problems: {source: "builtin:word-problems", split: train, where: {operations: [2]}}
# One problem for each calculation, because the intervals assume independent problems.
validation: {source: "builtin:word-problems", split: validation, where: {operations: [2]}, distinct: solution}
tests:
  held-out: {source: "builtin:word-problems", split: test, where: {operations: [2]}, distinct: solution}
  svamp: {source: null, limit: 150}  # give the file as tests.svamp.source=FILE
eval: {temperature: 0, max_tokens: 96}

seeds: 5
arms:
  grpo:
    train: {rewards: {reasoning_score: null}}
  grpo-r:
    candidates:
      reasoning_score:
        weight: [0.3, 0.1]
        divergence: [reverse_kl, jsd]
        layers: [[20, 26], [15, 20]]
        overthinking: [cap, zero]
    audit: 32
  shuffled:
    like: grpo-r
    train: {rewards: {reasoning_score: {type: "scripts.study.control:ShuffledScore"}}}
  probe:
    train: {rewards: {reasoning_score: null, probe: {type: probe, direction: penalize}}}
    candidates:
      probe: {weight: [1.0, 0.3]}
    audit: 32
probe: {problems: 96, samples: 2}

target: 0.5
window: 4
