"""An attempt with a workspace, on any launcher: setup, the agent, and then the verifier."""
