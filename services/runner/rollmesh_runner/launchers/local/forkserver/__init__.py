"""What runs in the agent's own Python, which may not have Rollmesh. These modules use the standard library alone."""
