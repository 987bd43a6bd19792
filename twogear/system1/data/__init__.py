"""What System 1 is trained on."""
