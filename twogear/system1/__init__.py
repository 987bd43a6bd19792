"""The small local model that makes routine decisions."""
