"""Dynamic group discovery: Poisson preferences, completed by Tucker, clustered by density peaks."""
