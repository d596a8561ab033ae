"""The checks, worker processes and report of scripts/survey_models.py."""
