"""The model APIs that agents speak. Each translates to and from `exchange`, and does nothing else."""
