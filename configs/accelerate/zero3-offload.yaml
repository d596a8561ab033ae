# ZeRO-3 with the shards offloaded to CPU memory. The slowest layout, with the least GPU memory.
distributed_type: DEEPSPEED
num_processes: 8  # or --num_processes N
main_process_ip: 127.0.0.1
mixed_precision: 'no'  # rlmech enables bfloat16 if the hardware supports it; see `trainer.bf16`
deepspeed_config:  # the batch size and clipping come from `trainer:`
  deepspeed_multinode_launcher: standard
  zero_stage: 3
  zero3_init_flag: true
  offload_optimizer_device: cpu
  offload_param_device: cpu
