"""The schema of every option, and the YAML loader. Nothing here imports torch."""
