"""Envoy, which stands between the agent and the mesh: its process, its configuration and its filter."""
