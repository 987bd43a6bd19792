"""The files that `twogear init` copies."""
