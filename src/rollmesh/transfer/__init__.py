"""Streaming weights from the learner's processes to the engine's, on one machine.

Each worker of the engine is a `Receiver`, and listens on a Unix socket in the learner's private folder. The engine
names those sockets to the learner through a `Stream`. A `Sender` then packs the tensors into buckets, and moves each
over the link that suits the two devices.

vLLM's workers import this package in their own environment, so it needs only torch and numpy.
"""
