"""What every service runs on: its context, its database and its child processes."""
