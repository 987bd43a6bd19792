"""Training and evaluating models from files."""
