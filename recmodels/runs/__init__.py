"""Carries out `recmodels train` and `recmodels tune`: a job's config, fits, processes and folder."""
