"""Public models: System 1's input and output, and the API's replies."""
