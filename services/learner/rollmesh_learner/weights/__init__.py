"""How new weights reach the gateway."""
