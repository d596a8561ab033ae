"""Converts prompts to token ids, and finds reasoning blocks, steps and stop strings in responses."""
