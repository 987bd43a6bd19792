"""Finding values in text and in results, and reading them as a schema's types."""
