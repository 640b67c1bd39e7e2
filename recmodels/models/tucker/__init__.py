from recmodels.models.tucker.model import Tucker, TuckerSettings

__all__ = ["Tucker", "TuckerSettings"]
