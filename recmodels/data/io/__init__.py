"""From bytes to a checked table, and back."""
