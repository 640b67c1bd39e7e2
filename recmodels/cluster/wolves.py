"""The wolf pack algorithm (Wu et al. 2013), which searches for the starting centres of fuzzy c-means.

A wolf's position is a whole set of centres. Its fitness is their fuzzy c-means objective J, so lower is
better, and the wolf with the lowest is the leader. A generation has four moves: the next best wolves scout
around themselves, the leader calls the others, all besiege the leader, and the worst are replaced.

This use of it follows Wang and Li, "Hybrid recommendation algorithm combining the wolf pack algorithm and
fuzzy clustering". Symbols in the comments, such as N, h and step_a, are those of the published algorithm.
"""

import math

import torch
from torch import Tensor, nn

from recmodels.arguments import checked
from recmodels.cluster.centres import check_and_centre
from recmodels.cluster.fuzzy import objectives, safe_fuzzifier
from recmodels.errors import require
from recmodels.ops import random
from recmodels.ops.precision import full_precision
from recmodels.ops.state import buffer

# These are the defaults. Wang and Li allow 300 generations and 30 scouting steps; fewer cost far less time.
WOLVES = 50  # N, at its usual value
GENERATIONS = 12  # k_max
SCOUT_STEPS = 3  # T_max

# These two are Wang and Li's values.
_SCOUT_RATIO = 4  # alpha: the best N / (alpha + 1) to N / alpha wolves after the leader are scouts
_RENEWAL_RATIO = 6  # beta: the worst N / (2 beta) to N / beta wolves are replaced

_N_DIRECTIONS = 10  # h, at its usual value: the number of trials in a scouting step

# The rest were chosen empirically. Each trades the time of the search against its thoroughness.
_STEPS_PER_RANGE = 20  # S: a scouting step is each coordinate's range divided by this
_MIN_IMPROVEMENT = 1e-3  # A generation is idle if it lowers the leader's J by no more than this fraction.
_MAX_IDLE_GENERATIONS = 5  # The pack has stalled after this many idle generations in a row.
_MAX_SAMPLE_SIZE = 2048  # Fitness is measured on a sample of this many points.


@checked
@full_precision()
def wolf_pack(
    points: Tensor,
    clusters: int,
    *,
    fuzzifier: float | None = None,
    wolves: int = WOLVES,
    generations: int = GENERATIONS,
    scout_steps: int = SCOUT_STEPS,
    literal: bool = False,
) -> Tensor:
    """Search for good starting centres for `fuzzy_cmeans`.

    Args:
        points: An (n, width) matrix with a row for each point.
        clusters: The number of centres, from 1 to n.
        fuzzifier: The exponent m of fuzzy c-means. By default `safe_fuzzifier` chooses it from the points.
        wolves: The size of the pack, at least 2.
        generations: The maximum number of generations. They end earlier if the leader stops improving.
        scout_steps: The maximum number of scouting steps in a generation.
        literal: If True, follow the published algorithm more closely. `WolfPack` gives the differences.

    Returns:
        The leader's centres, (clusters, width), to pass to `fuzzy_cmeans` as `start`.

    Example:
        >>> import torch
        >>> from recmodels.cluster.fuzzy import fuzzy_cmeans
        >>> points = torch.tensor([[0.0], [1.0], [10.0], [11.0]])
        >>> centres = wolf_pack(points, 2)
        >>> centres.shape
        torch.Size([2, 1])
        >>> fuzzy_cmeans(points, 2, start=centres).labels.bincount().tolist()
        [2, 2]
    """
    pack = WolfPack(points, clusters, fuzzifier, wolves=wolves, scout_steps=scout_steps, literal=literal)
    for _ in range(generations):
        pack.generation()
        if pack.stalled():
            break
    return pack.leader()


class WolfPack(nn.Module):
    """The state of the search, for callers that run it one generation at a time.

    Between moves the wolves are sorted by fitness, so the leader has the index 0. Only the buffers change.

    By default, new wolves take random points as their centres, scouts try random directions, and each wolf's
    centres are matched with the leader's before it runs toward them. In a `literal` pack, new wolves start
    anywhere in the points' bounding box, scouts move along its diagonal, and no centres are matched.
    """

    def __init__(
        self,
        points: Tensor,
        clusters: int,
        fuzzifier: float | None = None,
        *,
        wolves: int = WOLVES,
        scout_steps: int = SCOUT_STEPS,
        literal: bool = False,
    ) -> None:
        super().__init__()
        require(wolves >= 2, f"wolves must be at least 2, not {wolves}.")
        points, self.mean = check_and_centre(points, clusters)
        self.fuzzifier = safe_fuzzifier(points) if fuzzifier is None else fuzzifier
        self.n_clusters = clusters
        self.scout_steps = scout_steps
        self.literal = literal

        # The siege multiplies two lengths, so the points are standardized to make it independent of units.
        root_mean_square = float(points.square().mean().sqrt())
        self.scale = root_mean_square if root_mean_square else 1.0
        sample = random.permutation(len(points), points.device)[: max(_MAX_SAMPLE_SIZE, clusters)]
        self.points = points[sample] / self.scale
        # This turns the J of the standardized sample into an estimate of the J of all the points.
        self.fitness_scale = self.scale**2 * len(points) / len(sample)
        self.low, self.high = self.points.aminmax(dim=0)
        # This is step_a, (width,). The call uses step_b = 2 step_a, and the siege step_c = step_a / 2.
        self.scout_step = (self.high - self.low) / _STEPS_PER_RANGE

        self.positions = buffer(self._random_positions(wolves))  # (wolves, clusters, width)
        self.fitness = buffer(self._fitness(self.positions))  # (wolves,)
        # These count the idle generations in a row, and all the positions whose fitness has been measured.
        self.idle = buffer(torch.zeros((), dtype=torch.int64, device=points.device))
        self.evaluations = buffer(torch.tensor(wolves, device=points.device))
        self._sort_by_fitness()

    def leader(self) -> Tensor:
        """Return the leader's centres, (clusters, width), in the coordinates of the given points."""
        return self.positions[0] * self.scale + self.mean

    def stalled(self) -> bool:
        return bool(self.idle >= _MAX_IDLE_GENERATIONS)

    def generation(self) -> Tensor:
        """Scout, call, besiege and renew. Return the leader's fitness, which never rises."""
        previous_best = self.fitness[0].clone()
        n_wolves = len(self.fitness)
        n_scouts = _random_count(n_wolves / (_SCOUT_RATIO + 1), n_wolves / _SCOUT_RATIO)
        self.scout(n_scouts)
        self.call(n_scouts)
        self.siege()
        n_renewed = _random_count(n_wolves / (2 * _RENEWAL_RATIO), n_wolves / _RENEWAL_RATIO)
        self.renew(n_renewed)
        is_idle = self.fitness[0] >= previous_best * (1 - _MIN_IMPROVEMENT)
        self.idle = torch.where(is_idle, self.idle + 1, 0)
        return self.fitness[0].clone()

    def scout(self, n_scouts: int) -> None:
        """Move each of the `n_scouts` wolves after the leader to its best trial, until one takes the lead."""
        scouts = slice(1, 1 + n_scouts)
        each_scout = torch.arange(n_scouts, device=self.points.device)
        for _ in range(self.scout_steps):
            trials = scouting_trials(self.positions[scouts], self.scout_step, diagonal=self.literal)
            trial_fitness = self._evaluate(trials.flatten(0, 1)).view(n_scouts, _N_DIRECTIONS)
            best_fitness, best_trials = trial_fitness.min(1)
            self._keep_better(scouts, trials[each_scout, best_trials], best_fitness)
            if self.fitness.argmin() != 0:
                break
        self._sort_by_fitness()

    def call(self, n_scouts: int) -> None:
        """Run the wolves after the scouts to within a stride of the leader. A better one takes the lead."""
        if not self.literal:
            self.positions = match_centres(self.positions, self.positions[0])
        stride = 2 * self.scout_step
        is_called = torch.arange(len(self.positions), device=stride.device) > n_scouts
        for _ in range(_STEPS_PER_RANGE // 2):  # This many strides cross the whole bounding box.
            leader = self.positions[self.fitness.argmin()]
            is_far = ((self.positions - leader).abs() > stride).flatten(1).any(1)
            runners = (is_called & is_far).nonzero()[:, 0]
            if not len(runners):
                break
            self.positions[runners] = run_toward(self.positions[runners], leader, stride)
            self.fitness[runners] = self._evaluate(self.positions[runners])
        self._sort_by_fitness()

    def siege(self) -> None:
        """Let each other wolf try a move in proportion to its distance from the leader, kept if better."""
        trials = siege_trials(self.positions[1:], self.positions[0], self.scout_step / 2)
        self._keep_better(slice(1, None), trials, self._evaluate(trials))
        self._sort_by_fitness()

    def renew(self, n_renewed: int) -> None:
        """Replace the `n_renewed` worst wolves with random ones."""
        self.positions[-n_renewed:] = self._random_positions(n_renewed)
        self.fitness[-n_renewed:] = self._evaluate(self.positions[-n_renewed:])
        self._sort_by_fitness()

    def _random_positions(self, n_wolves: int) -> Tensor:
        if self.literal:
            fractions = random.uniform_like(self.low.expand(n_wolves, self.n_clusters, -1))
            return self.low + fractions * (self.high - self.low)
        # Taking the points with the largest random keys gives each wolf a sample without replacement.
        keys = random.uniform_like(self.points[:, 0].expand(n_wolves, -1))
        return self.points[keys.topk(self.n_clusters).indices]

    def _fitness(self, positions: Tensor) -> Tensor:
        return objectives(self.points, positions, self.fuzzifier) * self.fitness_scale

    def _evaluate(self, positions: Tensor) -> Tensor:
        """Return the fitness of `positions`, and add them to the count of evaluations."""
        self.evaluations += len(positions)
        return self._fitness(positions)

    def _keep_better(self, wolves: slice, trials: Tensor, trial_fitness: Tensor) -> None:
        is_better = trial_fitness < self.fitness[wolves]
        self.positions[wolves] = trials.where(is_better[:, None, None], self.positions[wolves])
        self.fitness[wolves] = trial_fitness.minimum(self.fitness[wolves])

    def _sort_by_fitness(self) -> None:
        self.fitness, order = self.fitness.sort(stable=True)
        self.positions = self.positions[order]


def scouting_trials(positions: Tensor, step: Tensor, diagonal: bool) -> Tensor:
    """Return x + sin(2 pi p / h) step for p = 1..h and each position x, as (wolves, h, clusters, width).

    Unless `diagonal`, each trial points the step in a direction of its own, by a random sign per coordinate.
    """
    turns = torch.arange(1, _N_DIRECTIONS + 1).to(positions) / _N_DIRECTIONS
    moves = torch.sin(2 * math.pi * turns)[:, None, None] * step
    moves = moves.expand(len(positions), -1, *positions.shape[1:])
    if not diagonal:
        moves = moves.where(random.uniform_like(moves) < 0.5, -moves)
    return positions[:, None] + moves


def run_toward(positions: Tensor, leader: Tensor, stride: Tensor) -> Tensor:
    """Return x + stride sign(leader - x) for each position x, without passing the leader."""
    return positions + (leader - positions).clamp(-stride, stride)


def siege_trials(positions: Tensor, leader: Tensor, step: Tensor) -> Tensor:
    """Return x + uniform(-1, 1) step |leader - x| for each position x."""
    return positions + random.uniform_like(positions, -1, 1) * step * (leader - positions).abs()


def match_centres(positions: Tensor, leader: Tensor) -> Tensor:
    """Reorder each wolf's centres, so that each has the index of a centre of the leader that is near it.

    The matching is greedy, with the closest pairs first. The order of the centres has no effect on J.
    """
    n_wolves, n_clusters, _ = positions.shape
    wolves = torch.arange(n_wolves, device=positions.device)
    # This is (wolves, the wolf's centres, the leader's centres).
    distances = torch.cdist(positions, leader[None], compute_mode="donot_use_mm_for_euclid_dist")
    matched = torch.empty_like(positions)
    for _ in range(n_clusters):
        closest_pair = distances.flatten(1).argmin(1)
        own_centre = closest_pair // n_clusters
        leader_centre = closest_pair % n_clusters
        matched[wolves, leader_centre] = positions[wolves, own_centre]
        distances[wolves, own_centre] = torch.inf
        distances[wolves, :, leader_centre] = torch.inf
    return matched


def _random_count(low: float, high: float) -> int:
    """Draw a whole number from `low` to `high`. If there is none between them, round `low` up."""
    smallest = math.ceil(low)
    n_choices = max(0, math.floor(high) - smallest) + 1
    return smallest + int(random.integers(n_choices, 1))
