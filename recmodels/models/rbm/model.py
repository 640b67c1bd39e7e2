"""The RBM family (Salakhutdinov et al. 2007; Georgiev and Nakov 2013; Zhang, Wang and Hou 2019)."""

from collections.abc import Iterable, Iterator, Sequence

import torch
from torch import Tensor
from torch.nn.functional import pad

from recmodels.data.indexed import Scale, Sizes, TrainingData
from recmodels.models.base import Chart, Model, Stage, Table
from recmodels.models.earlier import Earlier
from recmodels.models.rbm.baseline import Baseline
from recmodels.models.rbm.cases import Cases, Evidence
from recmodels.models.rbm.machine import Machine
from recmodels.models.rbm.pseudo_ratings import min_max_ratings
from recmodels.models.rbm.settings import Orientation, RBMSettings
from recmodels.models.rbm.tags import counted
from recmodels.models.rbm.training import ContrastiveDivergence
from recmodels.models.rbm.trust import friends_shares, trusted_friends
from recmodels.models.rbm.units import RealUnits, SoftmaxUnits
from recmodels.ops.memory import CPU, require_memory
from recmodels.ops.sparse import SparseRows, pair_dots
from recmodels.ops.state import SparseBuffer
from recmodels.ops.tiles import tiles

_TABLES = {"user": ("users", "items"), "item": ("items", "users")}  # of a machine's cases, and of its units
_CHART_UNITS = 100


class RBM(Model):
    """A conditional RBM with binary hidden units, trained by contrastive divergence. See `Machine`.

        P(h_j = 1 | v, c) = sigmoid(b_j + sum_{i observed} v_i W_ij + sum_i c_i D_ij)
        v_i | h           ~ Normal(a_i + sum_j W_ij h_j, 1), or a softmax over rating levels

    A case is a user, with a visible unit per item, or the reverse. A prediction is the mean of v_i given the
    case's hidden probabilities, averaged over the machines.
    """

    Settings = RBMSettings
    is_traceable = True
    shards_users = True
    architecture_settings = (
        "visible",
        "condition",
        "orientation",
        "hidden",
        "baseline",
        "centre",
        "normalize",
    )

    def __init__(self, settings: RBMSettings, sizes: Sizes) -> None:
        super().__init__(settings, sizes)
        self.formula = _formula(settings)
        self.baseline = Baseline(sizes, settings.baseline, settings.pseudo_ratings == "calibrated")
        self.units = (
            SoftmaxUnits() if settings.visible == "softmax" else RealUnits(settings.visible == "gaussian")
        )
        self._require_memory(CPU)
        n_flags = ("none", "rated", "rated_and_tagged").index(settings.condition)
        for side in settings.orientations:
            shape = (sizes.users, sizes.items) if side == "user" else (sizes.items, sizes.users)
            self.add_module(
                f"by_{side}", Machine(*shape, n_flags, settings.hidden, 0.5 if settings.centre else 0.0)
            )
        self.friends = SparseBuffer(sizes.users, sizes.users)

    @property
    def machines(self) -> dict[Orientation, Machine]:
        return {side: getattr(self, f"by_{side}") for side in self.settings.orientations}

    def stages(self, data: TrainingData) -> Iterator[Stage]:
        return self._stages(data, None)

    def warm_stages(self, data: TrainingData, earlier: Earlier) -> Iterator[Stage]:
        return self._stages(data, earlier)

    def _stages(self, data: TrainingData, earlier: Earlier | None) -> Iterator[Stage]:
        settings = self.settings
        yield from self.baseline.stages(data, settings.tag_rank)
        ratings, baseline = data.matrix(), self.baseline(data.rows.users, data.rows.items)
        self.units.fit(ratings.values, baseline)
        if self.sizes.is_lopsided and isinstance(self.units, SoftmaxUnits):
            self.units.calibrate(baseline)
        self._require_memory(data.device)
        if settings.trust:
            assert data.trust is not None
            friends = trusted_friends(
                data.trust, data.n_users, settings.trust_horizon, settings.trust_threshold, settings.friends
            )
            self.friends.store(friends_shares(friends, ratings.degrees(), settings.friend_weight))
        if earlier and earlier.model.units.channels != self.units.channels:  # the rating levels have changed
            earlier = None
        for side, machine in self.machines.items():
            machine.restart(self.units.channels)
            if earlier:
                machine.carry(
                    earlier.model.machines[side], earlier.items if side == "user" else earlier.users
                )
        evidence = self._evidence(data, ratings, baseline)
        yield ContrastiveDivergence(
            self.machines, self.units, evidence, settings, is_warm=bool(earlier and not earlier.is_outdated)
        )

    def _require_memory(self, device: torch.device) -> None:
        hidden, sides = self.settings.hidden, self.settings.orientations
        n_units = sum(self.sizes.items if side == "user" else self.sizes.users for side in sides)
        n_bytes = 20 * n_units * (self.units.channels + 2) * hidden
        require_memory(n_bytes, device, f"An RBM of {hidden} hidden units", "Lower model.hidden.")

    def _evidence(self, data: TrainingData, ratings: SparseRows, baseline: Tensor) -> Evidence:
        settings, rows = self.settings, data.rows
        flags = [] if settings.condition == "none" else [ratings]
        if settings.condition == "rated_and_tagged":
            assert data.tags is not None
            flags.append(counted(data.tags.users, data.tags.items, data.shape))
        if settings.pseudo_ratings == "min_max":
            pseudo = min_max_ratings(data, settings.pseudo_per_user)
            assert pseudo.ratings is not None
            users, items = torch.cat([rows.users, pseudo.users]), torch.cat([rows.items, pseudo.items])
            ratings = SparseRows.from_pairs(
                users, items, torch.cat([ratings.values, pseudo.ratings]), data.shape
            )
            baseline = self.baseline(ratings.entry_rows(), ratings.columns)
        return Evidence(ratings, baseline, tuple(flags))

    def _vectors(self, side: Orientation) -> tuple[Tensor, Tensor]:
        """One machine's (channels, users, width) and (channels, items, width), whose products are a + W f."""
        machine = self.machines[side]
        features, weights = machine.features[None], machine.weights[:]
        if self.settings.trust:  # a unit's input is linear in the user's vector, so this blends predictions
            features, weights = (
                (self._blended(features), weights) if side == "user" else (features, self._blended(weights))
            )
        cases, units = (
            pad(features, (0, 1), value=1.0),
            torch.cat([weights, machine.visible_bias[..., None]], dim=2),
        )
        return (cases, units) if side == "user" else (units, cases)

    def _blended(self, by_user: Tensor) -> Tensor:
        friends = self.friends.matrix
        return torch.stack(
            [(1 - friends.row_sums()[:, None]) * channel + friends @ channel for channel in by_user]
        )

    def forward(self, users: Tensor, items: Tensor) -> Tensor:
        channels, scores = self.units.channels, []
        machines = [[part.expand(channels, -1, -1) for part in self._vectors(side)] for side in self.machines]
        for tile in tiles(users.shape[0], 32 * channels, users.device):
            inputs = (
                torch.stack([pair_dots(left[k], users[tile], right[k], items[tile]) for k in range(channels)])
                for left, right in machines
            )
            scores.append(self._mean_rating(self.baseline(users[tile], items[tile]), inputs))
        return torch.cat(scores)

    def score_users(self, users: Tensor) -> Tensor:
        by_user, by_item = zip(*map(self._vectors, self.machines), strict=True)
        return self._score_vectors(
            self.baseline.user_vectors(users), [part[:, users] for part in by_user], by_item
        )

    def score_histories(self, histories: SparseRows) -> Tensor:
        """A new user is a new case of the user machine, and a new visible unit of the item machine."""
        settings = self.settings
        base_vectors, baseline = self.baseline.fold_in(histories)
        flags = () if settings.condition == "none" else (histories,)
        cases = Cases(Evidence(histories, baseline, flags), settings.normalize)
        vectors = [
            pad(machine.infer(cases, self.units), (0, 1), value=1.0)[None]
            if side == "user"
            else machine.fit_units(histories, baseline, self.units, settings.weight_decay)
            for side, machine in self.machines.items()
        ]
        return self._score_vectors(base_vectors, vectors, [self._vectors(side)[1] for side in self.machines])

    def _score_vectors(
        self, base_by_user: Tensor, by_user: Sequence[Tensor], by_item: Sequence[Tensor]
    ) -> Tensor:
        """Score all items, from users' vectors for the baseline and for each machine."""
        base_by_item = self.baseline.item_vectors()
        if isinstance(self.units, RealUnits):  # all is linear, so one product does it
            left = torch.cat([base_by_user, *(vectors[0] * self._worth() for vectors in by_user)], dim=1)
            return left @ torch.cat([base_by_item, *(vectors[0] for vectors in by_item)], dim=1).T
        scores = base_by_user @ base_by_item.T
        for tile in tiles(len(base_by_item), 128 * self.units.channels * len(scores), scores.device):
            inputs = (left @ right[:, tile].mT for left, right in zip(by_user, by_item, strict=True))
            scores[:, tile] = self._mean_rating(scores[:, tile], inputs)
        return scores

    def _mean_rating(self, baseline: Tensor, inputs: Iterable[Tensor]) -> Tensor:
        units = self.units
        resting = units.resting_input(baseline)
        return torch.stack([units.decode(units.mean(part.add_(resting))) for part in inputs]).mean(dim=0)

    def _worth(self) -> Tensor:
        """What one machine's input to a real unit adds to the score."""
        return self.units.spread / len(self.machines)

    def item_vectors(self) -> Tensor:
        """The item's weights, as an effect on the rating, beside its hidden features, at equal size."""
        parts = [
            self.units.decode(machine.weights) if side == "user" else machine.features
            for side, machine in self.machines.items()
        ]
        centred = [part - part.mean(dim=0) for part in parts]
        return torch.cat([part / part.norm().clamp(min=1e-12) for part in centred], dim=1)

    def tables(self, scale: Scale) -> dict[str, Table]:
        tables = self.baseline.tables(scale)
        for side in self.machines:
            cases, units = (tables[name] for name in _TABLES[side])
            by_case, by_unit = self._vectors(side)[:: 1 if side == "user" else -1]
            cases["hidden"], weights, bias = by_case[0, :, :-1], by_unit[..., :-1], by_unit[..., -1]
            if isinstance(self.units, RealUnits):
                units["bias"] = units["bias"] + bias[0] * self._worth() * scale.std
                units["weights"] = weights[0] * self._worth() * scale.std
            else:
                units["level_bias"], units["weights"] = bias.T, weights.transpose(0, 1).flatten(1)
            machine = self.machines[side]
            units |= {
                f"{kind}_flags": weights
                for kind, weights in zip(("rated", "tagged"), machine.flag_weights, strict=False)
            }
            tables[f"{side}_machine"] = {"hidden_bias": machine.hidden_bias}
        if isinstance(self.units, SoftmaxUnits):
            intercepts, slopes = self.units.resting_line()
            ratings = scale.unstandardize(self.units.levels).float()
            tables["levels"] = {"rating": ratings, "intercept": intercepts, "slope": slopes / scale.std}
        return tables

    def charts(self) -> dict[str, Chart]:
        charts = {}
        for side, machine in self.machines.items():
            weights = self.units.decode(machine.weights)
            strongest = weights.norm(dim=1).topk(min(_CHART_UNITS, len(weights))).indices
            label = f"{_TABLES[side][1]} with the largest weights"
            charts[f"{side}_weights"] = Chart("image", weights[strongest], "hidden unit", label)
            spread = machine.features.std(dim=0, correction=0).sort(descending=True).values
            charts[f"{side}_hidden_spread"] = Chart("bars", spread, "hidden unit", f"sd over {side}s")
        return charts


def _formula(settings: RBMSettings) -> str:
    roles = [_TABLES[side] for side in settings.orientations]
    baseline = "users.bias + items.bias"
    if settings.pseudo_ratings == "calibrated":
        baseline += " + dot(users.tags, items.tags)"
    if settings.visible != "softmax":
        return " + ".join(["global_mean", baseline, *(f"dot({c}.hidden, {u}.weights)" for c, u in roles)])
    machines = " and ".join(f"(cases={cases}, units={units})" for cases, units in roles)
    return (
        f"the mean, over {machines}, of sum_k levels.rating[k] * softmax_k(levels.intercept[k] + "
        f"levels.slope[k] * ({baseline}) + units.level_bias[k] + dot(cases.hidden, block k of units.weights))"
    )
