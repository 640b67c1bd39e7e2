"""The experiments of the four papers, which `recmodels train experiment=NAME` runs."""
