"""The Temporal workflows. Their history holds references and counters, never content."""
