# GRPO-R on a 135M model and generated word problems: four to ten minutes on two CPU cores.
model: HuggingFaceTB/SmolLM2-135M-Instruct
lora: {r: 16, lora_alpha: 32, target_modules: all-linear}
data:
  source: builtin:word-problems
  system_prompt: Solve the problem.
  examples:  # shows the format of an answer, so that nearly all responses finish from the start
    - prompt: Sam has 21 pens. He buys 4 more. Then he loses 2 of them. How many pens does he have now?
      response: Sam has 21 pens. He buys 4 more, so he has 21 + 4 = 25. Then he loses 2 of them, so he has 25 - 2 = 23.
  holdout: 128
steps: sentence
rewards:
  - type: accuracy
  - type: reasoning_score
    weight: 0.1
    layers: [20, 26]  # two of the default seven: on a CPU, each costs a quarter of a forward pass
trainer:
  output_dir: runs/quickstart
  max_steps: 28
  learning_rate: 7.0e-4
  per_device_train_batch_size: 32
  num_generations: 4
  max_completion_length: 64
  mask_truncated_completions: false  # a truncated response is graded, and included in the loss
  activation_checkpointing: false
