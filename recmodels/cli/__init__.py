"""The `recmodels` command."""
