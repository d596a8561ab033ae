# GRPO-R: the baseline with the Reasoning Score's shaping. The file that this extends explains the source tags.
extends: grpo-r1-distill-1.5b
rewards:
  - type: reasoning_score
    weight: 0.1  # [recalled] α
    scale: 1.0  # raw scores, so that α and τ are in the paper's units
    threshold: 4.0  # [recalled] τ
    overthinking: zero  # [second-hand]
    divergence: reverse_kl  # [second-hand] what the authors' code computes
    layers: [14, 16, 18, 20, 22, 24, 26]  # [second-hand] for the 7B model, which has 28 decoder layers too
    estimator: centred  # [ours]; `pooled` is [recalled] as the paper's, but rewards short responses
