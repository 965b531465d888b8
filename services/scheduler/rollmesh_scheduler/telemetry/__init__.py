"""The scheduler's metrics, and the export of traces."""
