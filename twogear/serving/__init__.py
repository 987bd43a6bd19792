"""Running System 1 for jobs: batching, champion and challenger, remote models."""
