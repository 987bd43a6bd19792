"""What System 1 learns from, its models, and the evidence about them."""
