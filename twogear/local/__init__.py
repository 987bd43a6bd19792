"""Running Twogear's parts in this process."""
