"""Writes, locks, identifies and validates stored artifacts, and resolves their paths after a move."""
