"""`rollmesh audit`: whether a project's reward pays for solving its tasks, and for nothing else."""
