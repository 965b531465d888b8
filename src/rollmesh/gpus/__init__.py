"""Which GPUs a machine has, and which part of a run gets each."""
