"""The model APIs that agents call."""
