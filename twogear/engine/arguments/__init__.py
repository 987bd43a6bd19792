"""Filling, validating and repairing a call's arguments."""
