"""Runs each attempt in a pod of its own, beside Envoy and the Python sidecar."""
