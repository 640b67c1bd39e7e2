"""A kernel that cannot run, or is wrong, gives way to PyTorch with one message."""

import sys

import numpy as np
import pytest
import torch

import recmodels
from recmodels.ops import kernels, sparse
from tests.support import ragged_matrix

gather = pytest.importorskip("recmodels.ops.kernels.gather")
regressions = pytest.importorskip("recmodels.ops.kernels.regressions")
FRAME = recmodels.generate(users=6, items=6, ratings=24).to_frame()


@pytest.fixture(autouse=True)
def first_use(monkeypatch):
    """Kernels are on and unproven. With no GPU, they run in Triton's interpreter."""
    monkeypatch.delenv("RECMODELS_KERNELS", raising=False)
    for kernel in kernels.KERNELS.values():
        monkeypatch.setattr(kernel, "_verified_variants", set())
        monkeypatch.setattr(kernel, "_faults", {})
    if not torch.cuda.is_available():
        monkeypatch.setattr(kernels, "can_take", lambda tensor: kernels.are_enabled())


def no_compiler(monkeypatch):
    def launch(*arguments, **options):
        raise RuntimeError("Failed to find C compiler. Please specify via CC environment variable.")

    monkeypatch.setattr(type(gather.row_sums_kernel), "__getitem__", lambda kernel, grid: launch)


def no_triton(monkeypatch):
    monkeypatch.setitem(sys.modules, "triton", None)
    for module in gather, regressions:
        monkeypatch.delitem(sys.modules, module.__name__)


def wrong_sums(monkeypatch):
    right = gather.row_sums
    monkeypatch.setattr(gather, "row_sums", lambda *arguments: 1.01 * right(*arguments))


def unwritten_draws(monkeypatch):
    def unwritten(targets, features, confidence, means, noise, jitter):
        return means * torch.nan, noise * torch.nan, confidence * torch.nan

    monkeypatch.setattr(regressions, "posteriors", unwritten)


def scores():
    return recmodels.fit("svdpp", FRAME, rank=2, epochs=1, exposure="none").predict(FRAME).score


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (no_compiler, "Failed to find C compiler"),
        (no_triton, "import of triton"),
        (wrong_sums, "gather.row_sums gives wrong results"),
        (unwritten_draws, "regressions.posteriors gives wrong results"),
    ],
)
def test_training_gives_the_right_model_and_one_message(monkeypatch, caplog, damage, message):
    with monkeypatch.context() as patch:
        patch.setenv("RECMODELS_KERNELS", "0")
        expected = scores()
    damage(monkeypatch)
    np.testing.assert_allclose(scores(), expected, atol=1e-3)
    (line,) = [record.getMessage() for record in caplog.records if record.levelname == "WARNING"]
    assert message in line
    assert "\n" not in line


def test_a_sound_kernel_is_checked_once_and_then_used(monkeypatch, caplog):
    sizes, right = [], gather.pair_dots
    monkeypatch.setattr(gather, "pair_dots", lambda *parts: sizes.append(len(parts[1])) or right(*parts))
    table, rows = torch.ones(3, 5), torch.arange(3)
    if torch.cuda.is_available():
        table, rows = table.cuda(), rows.cuda()
    for _ in range(2):
        assert sparse.pair_dots(table, rows, table, rows).tolist() == [5, 5, 5]
    assert sizes[1:] == [3, 3]
    assert not caplog.records


def compiled_variant(options, width):
    """What Triton compiles anew for: the constants, and whether an integer is 1 or a multiple of 16."""
    return options["LANES"], options["HAS_EXTRA_COLUMN"], width == 1, width % 16 == 0


@pytest.mark.parametrize(
    "widths", [[256], [266], [257], [256, 266, 257, 193], [8, 1, 16], [100, 96]], ids=str
)
def test_each_variant_that_runs_was_checked_first(monkeypatch, widths):
    checked, run = set(), set()
    matrix = ragged_matrix(3, 4).to("cuda" if torch.cuda.is_available() else "cpu")

    def spy(kernel, grid):
        def launch(
            offsets, columns, values, table, cut_rows, partial_sums, sums, width, n_packets, **options
        ):
            (run if len(sums) == matrix.n_rows else checked).add(compiled_variant(options, width))
            assert run <= checked

        return launch

    monkeypatch.setattr(type(gather.row_sums_kernel), "__getitem__", spy)
    monkeypatch.setattr(kernels, "TOLERANCE", torch.inf)
    monkeypatch.setattr(torch.Tensor, "new_empty", torch.Tensor.new_zeros)  # the spy writes no sums
    for width in widths:
        matrix @ torch.ones(4, width, device=matrix.device)
    assert len(run) == len(checked) >= min(len(widths), 3)
