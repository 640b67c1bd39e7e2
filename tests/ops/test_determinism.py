"""`trainer.deterministic`, and when a seed fixes a model."""

import warnings

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import recmodels
from recmodels.ops.determinism import deterministic

DATA = recmodels.generate(users=40, items=30, ratings=400)
STRICT = {"max_epochs": 1, "deterministic": True}


class OlderPyTorch(TorchDispatchMode):
    """Treats products as PyTorch 2.6 does on a card whose first product came before the variable was set."""

    def __init__(self):
        super().__init__()
        self.products = 0

    def __torch_dispatch__(self, operator, types, arguments=(), options=None):
        is_product = operator.overloadpacket.__name__ in ("mm", "bmm", "addmm")
        if is_product and torch.are_deterministic_algorithms_enabled():
            self.products += 1
            message = "This operation is not deterministic. Set CUBLAS_WORKSPACE_CONFIG=:4096:8."
            if not torch.is_deterministic_algorithms_warn_only_enabled():
                raise RuntimeError(message)
            warnings.warn(message, stacklevel=1)
        return operator(*arguments, **options or {})


def test_older_pytorch_fits_deterministically_after_an_earlier_product(recwarn):
    with OlderPyTorch() as older:
        recmodels.fit("ials", DATA, trainer=STRICT)
    assert older.products > 1
    assert not [warning for warning in recwarn if "CUBLAS" in str(warning.message)]
    assert not torch.are_deterministic_algorithms_enabled()
    assert not torch.is_deterministic_algorithms_warn_only_enabled()


def test_other_operators_that_vary_still_raise():
    repeated = torch.tensor([0, 0])
    with (
        OlderPyTorch(),
        deterministic(torch.device("cpu")),
        pytest.raises(UserWarning, match="put_ does not"),
    ):
        torch.zeros(2).put_(repeated, torch.ones(2))


def test_newer_pytorch_keeps_its_strict_mode():
    with deterministic(torch.device("cpu")):
        assert not torch.is_deterministic_algorithms_warn_only_enabled()


class VaryingSums(TorchDispatchMode):
    """Notes the operators that add floats on a GPU in no fixed order, unless deterministic mode is on."""

    def __init__(self):
        super().__init__()
        self.names = set()

    def __torch_dispatch__(self, operator, types, arguments=(), options=None):
        name = operator.overloadpacket.__name__.rstrip("_")
        is_free = (
            name in ("index_add", "scatter_add", "cumsum")
            and not torch.are_deterministic_algorithms_enabled()
        )
        if is_free and arguments[0].is_cuda and arguments[0].is_floating_point():
            self.names.add(name)
        return operator(*arguments, **options or {})


@pytest.mark.cuda
@pytest.mark.parametrize(
    ("name", "options"),
    [
        *[(name, {"trainer": STRICT}) for name in ("svdpp", "hybrid", "ease", "dgd", "rbm", "filled_knn")],
        ("svdpp", {"exposure": "none", "epochs": 2}),
    ],
)
def test_a_seed_fixes_the_model_on_a_gpu_where_the_docs_say_so(name, options):
    with VaryingSums() as varying:
        first = recmodels.fit(name, DATA, device="cuda", **options)
    assert not varying.names
    second = recmodels.fit(name, DATA, device="cuda", **options)
    torch.testing.assert_close(
        *(one.to("cpu").scorer.state_dict() for one in (first, second)), rtol=0, atol=0
    )
