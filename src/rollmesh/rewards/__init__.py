"""Who is at fault when a rollout fails, and what that rollout is then worth."""
