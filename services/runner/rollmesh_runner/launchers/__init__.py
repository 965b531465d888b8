"""The places where an agent can run. Each implements `base.Launcher`."""
