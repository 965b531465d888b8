"""The arithmetic of an update: advantages, the loss, the learning rate and the prefix tree. It does no I/O."""
