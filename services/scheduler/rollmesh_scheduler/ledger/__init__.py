"""The database of groups, rollouts and attempts, and the transactions on it."""
