"""The one Lightning loop, and the run folder that it fills."""
