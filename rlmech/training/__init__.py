"""`MechGRPOTrainer` and its collaborators: generation, scoring, advantages, reference, checkpointing, interruption."""
