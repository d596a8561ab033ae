"""Prompts, parsing, gates and best-of-N selection for interventions on flagged claims."""
