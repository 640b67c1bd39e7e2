"""Contrastive divergence against a loop, and against the exact likelihood."""

from functools import partial
from itertools import product

import pytest
import torch

from recmodels.models.rbm.cases import CaseBatch, CaseMatrices
from recmodels.models.rbm.cells import DenseCells, SparseCells
from recmodels.models.rbm.machine import BatchShard, Machine
from recmodels.models.rbm.units import RealUnits, SoftmaxUnits
from recmodels.ops.sparse import SparseRows

RATED = torch.tensor([[1, 1, 0, 1], [0, 1, 1, 0], [1, 0, 0, 0], [1, 1, 1, 1], [0, 0, 1, 1]]).bool()
TAGGED = torch.tensor([[0, 0, 1, 1], [0, 0, 0, 0], [1, 1, 1, 0], [0, 1, 0, 0], [0, 0, 0, 0]]).bool()
HIDDEN = 3
PARAMETERS = "weights", "flag_weights", "visible_bias", "hidden_bias"
UNITS = {"gaussian": lambda: RealUnits(True), "linear": lambda: RealUnits(False), "softmax": SoftmaxUnits}


def sparse(mask, values=None):
    rows, columns = mask.nonzero().T
    return SparseRows.from_pairs(rows, columns, values, mask.shape)


def tiny(kind, centre=0.5):
    count = int(RATED.sum())
    ratings = sparse(RATED, torch.arange(count).double() % 3 - 1)  # 0 is one of the three levels
    tagged = sparse(TAGGED, torch.ones(int(TAGGED.sum())).double())
    matrices = CaseMatrices(ratings, 0.3 * torch.randn(count).double(), (ratings, tagged))
    units = UNITS[kind]()
    units.fit(ratings.values, matrices.baseline)
    machine = Machine(5, 4, 2, HIDDEN, centre)
    shapes = (units.n_channels, 4, HIDDEN), (2, 4, HIDDEN), (units.n_channels, 4), (HIDDEN,)
    for name, shape, size in zip(PARAMETERS, shapes, (1.2, 0.2, 0.5, 0.5), strict=True):
        setattr(machine, name, torch.nn.Parameter(size * torch.randn(shape).double()))
    return machine, units, matrices


def divergence(machine, units, matrices, steps, normalize=True, layout=SparseCells):
    ratings = matrices.ratings
    whole = BatchShard(slice(None), ratings.n_rows, slice(None), ratings.n_entries)
    return machine.contrastive_divergence(CaseBatch(matrices, normalize, layout), units, steps, whole)[0]


class Case:
    """One case, spelled out."""

    def __init__(self, machine, units, matrices, case, normalize):
        self.entries = range(*matrices.ratings.offsets[case : case + 2].tolist())
        self.observed = RATED[case].nonzero()[:, 0].tolist()
        self.weight_scale = (1 + len(self.observed) / 200) ** -0.5 if normalize else 1
        self.flags = torch.stack([RATED[case], TAGGED[case]]).double()
        if normalize:
            self.flags *= 3 / self.flags.sum(dim=1, keepdim=True).clamp(min=1).sqrt()
        self.hidden_bias = machine.hidden_bias + torch.einsum("ki,kij->j", self.flags, machine.flag_weights)
        self.is_softmax = isinstance(units, SoftmaxUnits)
        ratings, baseline = matrices.ratings.values[self.entries], matrices.baseline[self.entries]
        if self.is_softmax:
            self.data = [(units.levels == rating).double() for rating in ratings]
            near = [-((units.levels - b) ** 2) / (2 * units.spread**2) for b in baseline]
            self.baseline_input = [units.log_shares + units.levels**2 / 2 + part for part in near]
            self.baseline_mean = [part.softmax(0) for part in self.baseline_input]
        else:
            self.data = [rating[None] / units.spread for rating in ratings]
            self.baseline_mean = self.baseline_input = [b[None] / units.spread for b in baseline]


def looped_divergence(machine, units, matrices, steps, normalize):
    n_entries = matrices.ratings.n_entries
    draws = [
        (torch.rand(5, HIDDEN, dtype=torch.float64), units.noise(n_entries, machine.weights))
        for _ in range(steps)
    ]
    total = {name: torch.zeros_like(getattr(machine, name)) for name in PARAMETERS}

    def hidden_means(case, states):
        inputs = case.hidden_bias.clone()
        for unit, state, baseline_mean in zip(case.observed, states, case.baseline_mean, strict=True):
            inputs += case.weight_scale * (state - baseline_mean) @ machine.weights[:, unit]
        return inputs.sigmoid()

    for index in range(5):
        case = Case(machine, units, matrices, index, normalize)
        states = case.data
        for uniforms, noise in draws:
            hidden = (uniforms[index] < hidden_means(case, states)).double()
            states = []
            for entry, unit, baseline_mean in zip(
                case.entries, case.observed, case.baseline_input, strict=True
            ):
                inputs = baseline_mean + machine.visible_bias[:, unit]
                inputs += case.weight_scale * machine.weights[:, unit] @ (hidden - machine.centre)
                if case.is_softmax:
                    level = torch.searchsorted(inputs.softmax(0).cumsum(0), noise[entry])
                    states.append(torch.eye(3).double()[level])
                else:
                    states.append(inputs + noise[entry])
        for sign, phase in (1, states), (-1, case.data):
            hidden = hidden_means(case, phase)
            total["hidden_bias"] += sign * hidden
            total["flag_weights"] += sign * case.flags[:, :, None] * hidden
            for unit, state, baseline_mean in zip(case.observed, phase, case.baseline_mean, strict=True):
                total["visible_bias"][:, unit] += sign * state
                total["weights"][:, unit] += (
                    sign * case.weight_scale * (state - baseline_mean).outer(hidden - machine.centre)
                )
    return total


@pytest.mark.parametrize("kind", UNITS)
@pytest.mark.parametrize(("steps", "centre", "normalize"), [(1, 0.5, True), (3, 0.0, False)])
@pytest.mark.parametrize(
    "layout", [SparseCells, partial(DenseCells, dtype=torch.float64)], ids=["sparse", "dense"]
)
def test_the_update_matches_a_loop(kind, steps, centre, normalize, layout):
    parts = tiny(kind, centre)
    torch.manual_seed(1)
    expected = looped_divergence(*parts, steps, normalize)
    torch.manual_seed(1)
    # The scales of a case are rounded to float32.
    tolerance = 1e-5 if normalize else 1e-12
    torch.testing.assert_close(divergence(*parts, steps, normalize, layout), expected, atol=tolerance, rtol=0)


def log_likelihood(machine, units, matrices):
    """Sums over all hidden states, with the visible units summed or integrated out."""
    total = 0
    states = torch.tensor(list(product([0.0, 1.0], repeat=HIDDEN))).double()
    for index in range(5):
        case = Case(machine, units, matrices, index, normalize=True)
        clamped = free = states @ case.hidden_bias
        for unit, state, baseline_input, baseline_mean in zip(
            case.observed, case.data, case.baseline_input, case.baseline_mean, strict=True
        ):
            drive = case.weight_scale * (states - machine.centre) @ machine.weights[:, unit].T
            inputs = baseline_input + machine.visible_bias[:, unit] + drive
            summed = inputs.logsumexp(dim=1) if case.is_softmax else inputs[:, 0] ** 2 / 2
            clamped = clamped + inputs @ state - drive @ baseline_mean
            free = free + summed - drive @ baseline_mean
        total = total + clamped.logsumexp(dim=0) - free.logsumexp(dim=0)
    return total


@pytest.mark.parametrize("kind", ["gaussian", "softmax"])
@torch.enable_grad()
def test_a_long_chain_follows_the_exact_gradient(kind):
    machine, units, matrices = tiny(kind)
    parameters = [getattr(machine, name).requires_grad_() for name in PARAMETERS]
    exact = torch.autograd.grad(-log_likelihood(machine, units, matrices), parameters)
    copies = 4000

    @torch.no_grad()
    def errors(steps):
        found = divergence(machine, units, matrices[torch.arange(5).repeat(copies)], steps)
        return [
            (found[name] / copies - part).norm() / part.norm()
            for name, part in zip(PARAMETERS, exact, strict=True)
        ]

    long, short = errors(100), errors(1)
    assert max(long) < 0.05
    assert long[0] < short[0] / 2
