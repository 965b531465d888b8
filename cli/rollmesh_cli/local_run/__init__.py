"""A run whose services are processes on this machine."""
