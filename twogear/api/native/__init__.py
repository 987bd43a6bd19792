"""Twogear's own routes, under /api."""
