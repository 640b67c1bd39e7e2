"""The one Lightning loop, and what it shows and saves."""
