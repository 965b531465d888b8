"""What a run tells its user: files, metrics, traces and warnings."""
