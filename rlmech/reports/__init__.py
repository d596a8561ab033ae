"""Offline HTML pages and matplotlib plots of runs, evaluations and scored files."""
