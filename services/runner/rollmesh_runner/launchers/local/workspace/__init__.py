"""A sandbox with a workspace on this machine, over its own programs or an image."""
