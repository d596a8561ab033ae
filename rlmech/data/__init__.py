"""Reads and writes users' data: sources, file formats, column mapping, conversations and labeled spans."""
