"""A job of the command: its config, its processes and its folder."""
