"""Dynamic group discovery: Poisson preferences, completed by Tucker and clustered by density peaks."""
