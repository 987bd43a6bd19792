"""Composing a process: the local stack, the API alone, or a worker alone."""
