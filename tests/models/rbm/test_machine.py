"""Contrastive divergence against a loop, and against the exact likelihood."""

from functools import partial
from itertools import product

import pytest
import torch

from recmodels.models.rbm.cases import Cases, Evidence
from recmodels.models.rbm.cells import DenseCells, SparseCells
from recmodels.models.rbm.machine import Machine, Share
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
    evidence = Evidence(ratings, 0.3 * torch.randn(count).double(), (ratings, tagged))
    units = UNITS[kind]()
    units.fit(ratings.values, evidence.baseline)
    machine = Machine(5, 4, 2, HIDDEN, centre)
    shapes = (units.channels, 4, HIDDEN), (2, 4, HIDDEN), (units.channels, 4), (HIDDEN,)
    for name, shape, size in zip(PARAMETERS, shapes, (1.2, 0.2, 0.5, 0.5), strict=True):
        setattr(machine, name, torch.nn.Parameter(size * torch.randn(shape).double()))
    return machine, units, evidence


def divergence(machine, units, evidence, steps, normalize=True, form=SparseCells):
    ratings = evidence.ratings
    whole = Share(slice(None), ratings.n_rows, slice(None), ratings.n_entries)
    return machine.contrastive_divergence(Cases(evidence, normalize, form), units, steps, whole)[0]


class Case:
    """One case, spelled out."""

    def __init__(self, machine, units, evidence, case, normalize):
        self.entries = range(*evidence.ratings.offsets[case : case + 2].tolist())
        self.observed = RATED[case].nonzero()[:, 0].tolist()
        self.coupling = (1 + len(self.observed) / 200) ** -0.5 if normalize else 1
        self.flags = torch.stack([RATED[case], TAGGED[case]]).double()
        if normalize:
            self.flags *= 3 / self.flags.sum(dim=1, keepdim=True).clamp(min=1).sqrt()
        self.hidden_bias = machine.hidden_bias + torch.einsum("ki,kij->j", self.flags, machine.flag_weights)
        self.is_softmax = isinstance(units, SoftmaxUnits)
        ratings, baseline = evidence.ratings.values[self.entries], evidence.baseline[self.entries]
        if self.is_softmax:
            self.data = [(units.levels == rating).double() for rating in ratings]
            near = [-((units.levels - b) ** 2) / (2 * units.spread**2) for b in baseline]
            self.resting_input = [units.log_shares + units.levels**2 / 2 + part for part in near]
            self.resting = [part.softmax(0) for part in self.resting_input]
        else:
            self.data = [rating[None] / units.spread for rating in ratings]
            self.resting = self.resting_input = [b[None] / units.spread for b in baseline]


def looped_divergence(machine, units, evidence, steps, normalize):
    n_entries = evidence.ratings.n_entries
    draws = [
        (torch.rand(5, HIDDEN, dtype=torch.float64), units.noise(n_entries, machine.weights))
        for _ in range(steps)
    ]
    total = {name: torch.zeros_like(getattr(machine, name)) for name in PARAMETERS}

    def hidden_means(case, states):
        inputs = case.hidden_bias.clone()
        for unit, state, resting in zip(case.observed, states, case.resting, strict=True):
            inputs += case.coupling * (state - resting) @ machine.weights[:, unit]
        return inputs.sigmoid()

    for index in range(5):
        case = Case(machine, units, evidence, index, normalize)
        states = case.data
        for chances, noise in draws:
            hidden = (chances[index] < hidden_means(case, states)).double()
            states = []
            for entry, unit, resting in zip(case.entries, case.observed, case.resting_input, strict=True):
                inputs = resting + machine.visible_bias[:, unit]
                inputs += case.coupling * machine.weights[:, unit] @ (hidden - machine.centre)
                if case.is_softmax:
                    level = torch.searchsorted(inputs.softmax(0).cumsum(0), noise[entry])
                    states.append(torch.eye(3).double()[level])
                else:
                    states.append(inputs + noise[entry])
        for sign, phase in (1, states), (-1, case.data):
            hidden = hidden_means(case, phase)
            total["hidden_bias"] += sign * hidden
            total["flag_weights"] += sign * case.flags[:, :, None] * hidden
            for unit, state, resting in zip(case.observed, phase, case.resting, strict=True):
                total["visible_bias"][:, unit] += sign * state
                total["weights"][:, unit] += (
                    sign * case.coupling * (state - resting).outer(hidden - machine.centre)
                )
    return total


@pytest.mark.parametrize("kind", UNITS)
@pytest.mark.parametrize(("steps", "centre", "normalize"), [(1, 0.5, True), (3, 0.0, False)])
@pytest.mark.parametrize(
    "form", [SparseCells, partial(DenseCells, dtype=torch.float64)], ids=["sparse", "dense"]
)
def test_the_update_matches_a_loop(kind, steps, centre, normalize, form):
    parts = tiny(kind, centre)
    torch.manual_seed(1)
    expected = looped_divergence(*parts, steps, normalize)
    torch.manual_seed(1)
    # The scales of a case are rounded to float32.
    tolerance = 1e-5 if normalize else 1e-12
    torch.testing.assert_close(divergence(*parts, steps, normalize, form), expected, atol=tolerance, rtol=0)


def log_likelihood(machine, units, evidence):
    """Sums over all hidden states, with the visible units summed or integrated out."""
    total = 0
    states = torch.tensor(list(product([0.0, 1.0], repeat=HIDDEN))).double()
    for index in range(5):
        case = Case(machine, units, evidence, index, normalize=True)
        clamped = free = states @ case.hidden_bias
        for unit, state, resting_input, resting in zip(
            case.observed, case.data, case.resting_input, case.resting, strict=True
        ):
            drive = case.coupling * (states - machine.centre) @ machine.weights[:, unit].T
            inputs = resting_input + machine.visible_bias[:, unit] + drive
            summed = inputs.logsumexp(dim=1) if case.is_softmax else inputs[:, 0] ** 2 / 2
            clamped = clamped + inputs @ state - drive @ resting
            free = free + summed - drive @ resting
        total = total + clamped.logsumexp(dim=0) - free.logsumexp(dim=0)
    return total


@pytest.mark.parametrize("kind", ["gaussian", "softmax"])
@torch.enable_grad()
def test_a_long_chain_follows_the_exact_gradient(kind):
    machine, units, evidence = tiny(kind)
    parameters = [getattr(machine, name).requires_grad_() for name in PARAMETERS]
    exact = torch.autograd.grad(-log_likelihood(machine, units, evidence), parameters)
    copies = 4000

    @torch.no_grad()
    def errors(steps):
        found = divergence(machine, units, evidence[torch.arange(5).repeat(copies)], steps)
        return [
            (found[name] / copies - part).norm() / part.norm()
            for name, part in zip(PARAMETERS, exact, strict=True)
        ]

    long, short = errors(100), errors(1)
    assert max(long) < 0.05
    assert long[0] < short[0] / 2
