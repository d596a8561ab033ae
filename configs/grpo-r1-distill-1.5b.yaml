# Plain GRPO: the baseline of Sun et al., "Mechanistic Detection and Mitigation of Hallucination in Large Reasoning
# Models" (ICLR 2026). It has not been run at full size.
#
# The authors' summary of the paper gives the benchmarks. Every other setting has a source tag:
#   [second-hand]  from other people's accounts of the paper
#   [recalled]     from memory of the paper, and not confirmed
#   [ours]         our choice, where we do not know the paper's
model: deepseek-ai/DeepSeek-R1-Distill-Qwen-1.5B  # the summary's "DeepSeek-R1-1.5B"
lora:
  r: 16  # [recalled]
  lora_alpha: 32  # [ours]
  target_modules: all-linear  # [ours]
data:
  source: open-r1/OpenR1-Math-220k  # [second-hand]
  config: default  # [ours]
  split: train
  limit: 2000  # [second-hand] the number; [ours] that they are the first
  instruction: Please reason step by step, and put your final answer within \boxed{}.  # [ours]
rewards:
  - type: accuracy
  - type: format
    weight: 0.1  # [recalled]
    boxed: true  # [ours]
trainer:
  learning_rate: 1.0e-6  # [recalled]
  num_generations: 16  # [recalled]
  max_completion_length: 7680  # [recalled]
  # [ours], from here on
  mask_truncated_completions: false  # a truncated response is graded, and included in the loss
  num_train_epochs: 1
  per_device_train_batch_size: 2
  gradient_accumulation_steps: 8  # one prompt per device per step
  loss_type: dapo
  beta: 0.0
  activation_checkpointing: true
  save_steps: 50
  vllm_importance_sampling_mode: token_truncate  # with trainer.use_vllm=true
  vllm_max_model_length: 12288  # likewise: the prompt and the response
eval:  # [ours]: open-r1's protocol, with temperature 0.6, top-p 0.95 and up to 32,768 tokens
  benchmarks: [math500, aime2024, gpqa_diamond, gpqa_main, gpqa_extended]  # GPQA is gated: run `hf auth login`
