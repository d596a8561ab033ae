"""Train and compare recipes over several seeds, through the public commands. See docs/results/grpo-r.md."""
