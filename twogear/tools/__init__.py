"""Calling tools: Python functions and MCP servers."""
