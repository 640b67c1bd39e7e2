"""The RBM family (Salakhutdinov et al. 2007; Georgiev and Nakov 2013; Zhang, Wang and Hou 2019)."""

from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

from recmodels.data.indexed import Scale, TrainingData
from recmodels.models.base import Chart, Model, Need, Stage, Table
from recmodels.models.rbm.baseline import Baseline
from recmodels.models.rbm.cases import Cases, Evidence
from recmodels.models.rbm.machine import Machine
from recmodels.models.rbm.pseudo_ratings import min_max_ratings
from recmodels.models.rbm.settings import RBMSettings
from recmodels.models.rbm.tags import counted
from recmodels.models.rbm.training import ContrastiveDivergence
from recmodels.models.rbm.trust import blending_matrix, trusted_friends
from recmodels.models.rbm.units import RealUnits, SoftmaxUnits
from recmodels.ops.memory import require_memory
from recmodels.ops.sparse import SparseRows, pair_dots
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
    settings: RBMSettings

    def __init__(self, **settings: Any) -> None:
        super().__init__(**settings)
        chosen = self.settings
        self.baseline = Baseline(chosen.baseline, chosen.pseudo_ratings == "calibrated")
        self.units = (
            SoftmaxUnits() if chosen.visible == "softmax" else RealUnits(chosen.visible == "gaussian")
        )
        self.machines = {side: Machine(0.5 if chosen.centre else 0.0) for side in chosen.orientations}
        for side, machine in self.machines.items():
            self.add_module(f"by_{side}", machine)

        self.formula = _formula(chosen)

    @property
    def needs(self) -> set[Need]:
        settings = self.settings
        uses_tags = settings.condition == "rated_and_tagged" or settings.pseudo_ratings != "none"
        wanted: dict[Need, bool] = {"ratings": True, "tags": uses_tags, "trust": settings.trust}
        return {need for need, is_wanted in wanted.items() if is_wanted}

    @property
    def shards_users(self) -> bool:
        return True

    def stages(self, data: TrainingData) -> Iterator[Stage]:
        settings = self.settings
        yield from self.baseline.stages(data, settings.tag_rank)
        ratings = data.matrix()
        baseline = self.baseline.score_pairs(data.rows.users, data.rows.items)
        self.units.fit(ratings.values, baseline)

        n_units = sum(data.n_items if side == "user" else data.n_users for side in self.machines)
        n_bytes = 20 * n_units * (self.units.channels + 2) * settings.hidden
        require_memory(
            n_bytes, data.device, f"An RBM of {settings.hidden} hidden units", "Lower model.hidden."
        )

        blend = None
        if settings.trust:
            assert data.trust is not None
            friends = trusted_friends(
                data.trust, data.n_users, settings.trust_horizon, settings.trust_threshold, settings.friends
            )
            blend = blending_matrix(friends, ratings.degrees(), settings.friend_weight)
        after_publish = partial(self._blend_friends, *blend) if blend else lambda: None
        by_user = self._evidence(data, ratings, baseline)
        yield ContrastiveDivergence(self.machines, self.units, by_user, settings, after_publish)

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
            baseline = self.baseline.score_pairs(ratings.entry_rows(), ratings.columns)
        return Evidence(ratings, baseline, tuple(flags))

    def _blend_friends(self, own: Tensor, friends: SparseRows) -> None:
        """A unit's input is linear in the user's vector, so blending vectors blends predictions."""

        def blended(by_user: Tensor) -> Tensor:
            return own[:, None] * by_user + friends @ by_user

        if machine := self.machines.get("user"):
            machine.features = blended(machine.features)
        if machine := self.machines.get("item"):
            machine.weights = torch.stack([blended(channel) for channel in machine.weights])

    def score_pairs(self, users: Tensor, items: Tensor, times: Tensor | None = None) -> Tensor:
        parts = tiles(len(users), 32 * self.units.channels, users.device)
        return torch.cat([self._score_pairs(users[tile], items[tile]) for tile in parts])

    def _score_pairs(self, users: Tensor, items: Tensor) -> Tensor:
        inputs = []
        for side, machine in self.machines.items():
            cases, units = (users, items) if side == "user" else (items, users)
            dots = [pair_dots(machine.features, cases, channel, units) for channel in machine.weights]
            inputs.append(torch.stack(dots) + machine.visible_bias[:, units])
        return self._mean_rating(self.baseline.score_pairs(users, items), inputs)

    def score_users(self, users: Tensor) -> Tensor:
        vectors = [
            machine.case_vectors(machine.features[users]) if side == "user" else machine.unit_vectors(users)
            for side, machine in self.machines.items()
        ]
        return self._score_vectors(self.baseline.user_vectors(users), vectors)

    def score_histories(self, histories: SparseRows) -> Tensor:
        """A new user is a new case of the user machine, and a new visible unit of the item machine."""
        settings = self.settings
        base_vectors, baseline = self.baseline.fold_in(histories)
        flags = () if settings.condition == "none" else (histories,)
        cases = Cases(Evidence(histories, baseline, flags), settings.normalize)
        vectors = [
            machine.case_vectors(machine.infer(cases, self.units))
            if side == "user"
            else machine.fit_units(histories, baseline, self.units, settings.weight_decay)
            for side, machine in self.machines.items()
        ]
        return self._score_vectors(base_vectors, vectors)

    def _score_vectors(self, base_by_user: Tensor, by_user: list[Tensor]) -> Tensor:
        """Score all items, from users' vectors for the baseline and for each machine."""
        base_by_item = self.baseline.item_vectors()
        by_item = [
            machine.unit_vectors(slice(None)) if side == "user" else machine.case_vectors(machine.features)
            for side, machine in self.machines.items()
        ]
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
        """The item's weights, as a pull on the rating, beside its hidden features, at equal size."""
        parts = [
            self.units.decode(machine.weights) if side == "user" else machine.features
            for side, machine in self.machines.items()
        ]
        centred = [part - part.mean(dim=0) for part in parts]
        return torch.cat([part / part.norm().clamp(min=1e-12) for part in centred], dim=1)

    def tables(self, scale: Scale) -> dict[str, Table]:
        tables = self.baseline.tables(scale)
        for side, machine in self.machines.items():
            cases, units = (tables[name] for name in _TABLES[side])
            cases["hidden"] = machine.features
            if isinstance(self.units, RealUnits):
                units["bias"] = units["bias"] + machine.visible_bias[0] * self._worth() * scale.std
                units["weights"] = machine.weights[0] * self._worth() * scale.std
            else:
                units["level_bias"] = machine.visible_bias.T
                units["weights"] = machine.weights.transpose(0, 1).flatten(1)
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
