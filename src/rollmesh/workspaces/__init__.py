"""What an attempt with a workspace is to do, from the config and a task. The runner carries it out."""
