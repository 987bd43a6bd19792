"""The audit: its chain, export, verification and replay."""
