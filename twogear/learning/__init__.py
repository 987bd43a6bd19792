"""Training encoders, and measuring models on labelled rows."""
