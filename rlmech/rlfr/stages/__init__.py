"""The stages of the RLFR pipeline, and the cache that skips completed ones."""
