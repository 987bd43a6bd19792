"""The small models that read the encoder's vectors."""
