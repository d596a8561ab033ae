"""The built-in datasets, which are generated without network access."""
