"""The Python client, and how it reaches a server."""
