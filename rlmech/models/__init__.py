"""Model loading, and forward passes over packed batches."""
