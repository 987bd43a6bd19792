"""A remote System 1: any server of the System One API, asked for the first tool."""
