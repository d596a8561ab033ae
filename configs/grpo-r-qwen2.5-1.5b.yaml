# GRPO-R for a model without a think block. grpo-r1-distill-1.5b.yaml explains the source tags.
extends: grpo-r-r1-distill-1.5b
model: Qwen/Qwen2.5-1.5B-Instruct  # the summary's "Qwen2.5-1.5B"; [second-hand] that it is the Instruct model
rewards:
  - {name: format, think: false}  # [ours]
eval:
  max_tokens: 7680  # [ours]
