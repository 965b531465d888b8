"""Which tasks are run next, and how their rollouts reach the learner."""
