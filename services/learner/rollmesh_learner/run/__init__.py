"""A run's life: its start, its checkpoints, the user's controls and its end."""
