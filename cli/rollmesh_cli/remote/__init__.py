"""Serving a run to runners on other machines."""
