"""A package, so that one of this name which some library installs cannot hide it."""
