"""The span and the metrics of each model call."""
