"""A model call from its admission to its record, whichever API it came by."""
