# One GPU, or the CPU. The same as `rlmech train`.
distributed_type: 'NO'
num_processes: 1
mixed_precision: 'no'  # rlmech enables bfloat16 if the hardware supports it; see `trainer.bf16`
