"""Processes, the collectives between them, and their network interfaces."""
