# RLFR with the settings of Prasad et al. (arXiv 2602.10067), on open-ended prompts. It has never been run at this size.
# "Ours" marks a setting that is not confirmed as the paper's. Name your prompts and your judge:
#   accelerate launch --config_file configs/accelerate/zero3.yaml scripts/train.py rlfr-gemma-3-12b \
#     data.source=prompts.jsonl rlfr.judge.url=URL rlfr.judge.model=NAME
model: google/gemma-3-12b-it
lora: null  # ours
data:
  source: prompts.jsonl  # or a Hub dataset: LongFact-style questions in `prompt`, and perhaps a `domain`
rlfr:
  judge: {url: "http://localhost:8000/v1", model: judge}  # the paper's was Gemini 2.5 Pro with web search
  prompts: {test: 999, calibration: 1000, fit: 8000, train: 10000}  # ours, except `test`
  responses: {max_tokens: 2048, temperature: 1.0}  # ours
  interventions: {max_tokens: 128, gates: model}  # the length is ours
  probes:
    depths: [0.42, 0.63]
    size: 1024
    threshold: 0.7
    intervened_claims: 8000  # ours
  reward: {retraction_target: 0.4}
  monitor: {max_interventions: 30}
  test: {flagged_claims: 1000}  # ours
trainer:
  output_dir: runs/rlfr-gemma-3-12b
  max_steps: 360
  learning_rate: 1.0e-6
  lr_scheduler_type: constant  # ours
  num_generations: 32
  per_device_train_batch_size: 4  # ours, as is the accumulation: 32 claims per step on eight GPUs
  gradient_accumulation_steps: 32
  loss_type: cispo  # TRL's averages over the batch and has the KL term in the loss; the paper's averages by prompt
  epsilon_high: 4.0
  scale_rewards: batch
  cast_lm_head_to_fp32: true
  beta: 0.02
  sync_ref_model: true
  ref_model_sync_steps: 192
  ref_model_mixup_alpha: 1.0
  # Ours, with trainer.use_vllm=true on GPUs of 80 GB. The weights alone are 0.29 of one.
  vllm_gpu_memory_utilization: 0.5
  vllm_max_model_length: 8192
  vllm_enable_sleep_mode: true  # frees that memory during the update
