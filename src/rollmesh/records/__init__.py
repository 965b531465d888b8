"""How to read what a rollout recorded: its calls, events and messages."""
