"""A run's rollouts as files for other programs."""
