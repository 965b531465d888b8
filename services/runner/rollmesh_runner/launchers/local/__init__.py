"""Runs each agent as a process on this machine, behind one shared sidecar."""
