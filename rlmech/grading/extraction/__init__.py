"""Extracts a response's final answer. The gold answer is not an input, so each response yields one candidate."""
