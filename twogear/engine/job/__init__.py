"""A job: its records, its state, and what is due next."""
