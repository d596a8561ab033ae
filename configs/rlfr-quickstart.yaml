# RLFR on a 135M model and a table of facts about cities: a quarter of an hour on two recent CPU cores.
model: HuggingFaceTB/SmolLM2-135M-Instruct
lora: {r: 16, lora_alpha: 32, target_modules: all-linear}
data:
  source: builtin:facts
  system_prompt: Answer.
  examples:  # they show the format of an answer; with `data.examples=[]`, two are generated from the table
    - prompt: State the country of Lyon, Osaka, Cusco, Perth, Mombasa.
      response: >-
        The country of Lyon is France. The country of Osaka is Japan. The country of Cusco is Peru.
        The country of Perth is Australia. The country of Mombasa is Kenya.
    - prompt: State the currency of Leeds, Pune, Denver, Oaxaca, Turin.
      response: >-
        The currency of Leeds is the pound. The currency of Pune is the rupee. The currency of Denver is the dollar.
        The currency of Oaxaca is the peso. The currency of Turin is the euro.
rlfr:
  prompts: {test: 96, calibration: 72, fit: 520, train: 296}
  responses: {max_tokens: 80, temperature: 0.8}
  interventions: {max_tokens: 32, temperature: 0.8, examples: false}  # the warm-up teaches their format
  probes:
    depths: [0.42, 0.63, 0.8]
    network: contrast
    table_statements: true
    intervened_claims: 560
    threshold: 0.6  # a policy's errors are subtler than the base model's, and a higher threshold misses them
    false_flag_rate: 0.25  # of the log-probability control
  warmup: {steps: 36, learning_rate: 1.5e-3}
  reward:  # the RLFR guide says why these differ from the paper's
    declared: [correct, correct, correct, retract, retract]
    balanced: true
    lambda_gain: 0.4
    retraction_target: 0.72
  test: {flagged_claims: 200, word_problems: 48}
trainer:
  output_dir: runs/rlfr-quickstart
  max_steps: 44
  learning_rate: 2.0e-4
  beta: 0.05
  adam_beta1: 0.5
  warmup_steps: 2
  per_device_train_batch_size: 96
  num_generations: 8
  activation_checkpointing: false
