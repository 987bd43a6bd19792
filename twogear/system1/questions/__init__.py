"""Answering typed questions about a text: choices, scores, and yes or no."""
