"""Feature extraction: from the signal values of a response to the inputs of a detector."""
