"""The span and the metrics of each attempt."""
