from recmodels.models.dpf.model import DynamicPoisson, PoissonSettings

__all__ = ["DynamicPoisson", "PoissonSettings"]
