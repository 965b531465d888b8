"""The model in training: sampling from it, and changing its weights."""
