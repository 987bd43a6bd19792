"""From an agent file to checked types, with each mistake reported at its line."""
