"""The `recmodels` command. This is the only part of the package that imports Hydra."""
