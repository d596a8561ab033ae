# Several rewards from one forward pass. No paper trains this: the weights are untuned, and it has not been run at
# full size. To add a probe: 'rewards.probe={type: probe, path: DIR, direction: penalize}'
extends: grpo-r1-distill-1.5b
rewards:  # in addition to the inherited accuracy and format
  - {type: reasoning_score, weight: 0.3}
  - {type: attention_entropy, weight: 0.05}
