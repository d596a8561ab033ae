# Every GPU holds the full model and optimizer state. The fastest layout, if it fits in memory.
distributed_type: MULTI_GPU
num_processes: 8  # or --num_processes N
main_process_ip: 127.0.0.1
mixed_precision: 'no'  # rlmech enables bfloat16 if the hardware supports it; see `trainer.bf16`
