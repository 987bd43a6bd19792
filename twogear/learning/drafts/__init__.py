"""Drafting playbooks from past jobs."""
