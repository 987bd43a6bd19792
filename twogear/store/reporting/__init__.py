"""Reading many jobs at once for a person: searches, lists and figures, and the erasure of old content."""
