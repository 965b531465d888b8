"""What confines an agent on this machine."""
