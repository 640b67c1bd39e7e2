"""One `nn.Module` per method. Models see indices and standardized ratings, never ids or files."""
