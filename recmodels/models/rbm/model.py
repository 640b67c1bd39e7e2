"""The RBM family (Salakhutdinov et al. 2007; Georgiev and Nakov 2013; Zhang, Wang and Hou 2019)."""

from collections.abc import Iterable, Iterator, Sequence

import torch
from torch import Tensor
from torch.nn.functional import pad

from recmodels.data.indexed import Scale, Sizes, TrainingData
from recmodels.models.base import Chart, Model, Stage, Table
from recmodels.models.earlier import Earlier
from recmodels.models.rbm.baseline import RatingBaseline
from recmodels.models.rbm.cases import CaseBatch, CaseMatrices
from recmodels.models.rbm.machine import Machine
from recmodels.models.rbm.pseudo_ratings import min_max_ratings
from recmodels.models.rbm.settings import Orientation, RBMSettings
from recmodels.models.rbm.tags import count_matrix
from recmodels.models.rbm.training import ContrastiveDivergence
from recmodels.models.rbm.trust import blend_weights, trusted_friends
from recmodels.models.rbm.units import RealUnits, SoftmaxUnits, VisibleUnits
from recmodels.ops.memory import CPU, require_memory
from recmodels.ops.sparse import SparseRows, pair_dots
from recmodels.ops.state import SparseBuffer
from recmodels.ops.tiles import tiles

# For each orientation, these name the exported table of its cases, and that of its visible units.
_CASE_TABLE = {"user": "users", "item": "items"}
_UNIT_TABLE = {"user": "items", "item": "users"}
_N_FLAG_KINDS = {"none": 0, "rated": 1, "rated_and_tagged": 2}
_MAX_CHARTED_UNITS = 100
# These estimate the memory of a float32 weight with its gradient, Adam's two moments and a temporary,
# and that of the temporaries for each channel of a score, when pairs are scored and when all items are.
_BYTES_PER_WEIGHT = 20
_BYTES_PER_PAIR_CHANNEL = 32
_BYTES_PER_CELL_CHANNEL = 128


class RBM(Model):
    """One or two conditional RBMs with binary hidden units, trained by contrastive divergence.

        P(h_j = 1 | v, c) = sigmoid(b_j + sum_{i observed} v_i W_ij + sum_i c_i D_ij)
        v_i | h           ~ Normal(a_i + sum_j W_ij h_j, 1), or a softmax over rating levels

    A training case of the user machine is a user, with a visible unit v_i and flags c_i for each item. The
    item machine swaps those roles. A prediction is the mean of v_i given the case's hidden probabilities,
    averaged over the machines. A flag is 1 if the pair was rated or, for a second set of flags, tagged.

    `Machine` adds two things to these equations. A baseline, which predicts a rating from biases and tags,
    joins each visible unit's input. And h is centred and scaled into the case's hidden features.

    A unit has one channel if it is real-valued, and one for each rating level if it is a softmax. From the
    channels' mean states, `units.decode` gives the expected rating.

    A pseudo-rating is a guess at a missing rating, from how well the item matches the user's tags. Those of
    `min_max` are trained on like ratings, and `calibrated` ones are a term of the baseline.
    """

    Settings = RBMSettings
    is_traceable = True  # `forward` can be exported to ONNX
    shards_users = True  # training can split the users among processes
    # A warm start must keep the earlier model's values of these settings.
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
        self.baseline = RatingBaseline(
            sizes, has_biases=settings.baseline, has_tags=settings.pseudo_ratings == "calibrated"
        )
        self.units = _visible_units(settings)
        self._require_memory(CPU)
        n_flag_kinds = _N_FLAG_KINDS[settings.condition]
        centre = 0.5 if settings.centre else 0.0
        for orientation in settings.orientations:
            n_cases, n_units = self._shape(orientation)
            machine = Machine(n_cases, n_units, n_flag_kinds, settings.hidden, centre)
            self.add_module(f"by_{orientation}", machine)
        # A user's friends are those whom they trust most. This holds their weights in the user's predictions.
        self.friends = SparseBuffer(sizes.users, sizes.users)

    @property
    def machines(self) -> dict[Orientation, Machine]:
        return {orientation: getattr(self, f"by_{orientation}") for orientation in self.settings.orientations}

    def _shape(self, orientation: Orientation) -> tuple[int, int]:
        """Return the number of cases and the number of visible units of one machine."""
        if orientation == "user":
            return self.sizes.users, self.sizes.items
        return self.sizes.items, self.sizes.users

    def _require_memory(self, device: torch.device) -> None:
        n_hidden = self.settings.hidden
        n_units = sum(self._shape(orientation)[1] for orientation in self.settings.orientations)
        n_matrices = self.units.n_channels + max(_N_FLAG_KINDS.values())
        n_bytes = _BYTES_PER_WEIGHT * n_matrices * n_units * n_hidden
        require_memory(n_bytes, device, f"An RBM of {n_hidden} hidden units", "Lower model.hidden.")

    def stages(self, data: TrainingData) -> Iterator[Stage]:
        return self._stages(data, None)

    def warm_stages(self, data: TrainingData, earlier: Earlier) -> Iterator[Stage]:
        return self._stages(data, earlier)

    def _stages(self, data: TrainingData, earlier: Earlier | None) -> Iterator[Stage]:
        """Fit the baseline and then the machines. `earlier` holds the model that a warm start begins from."""
        settings = self.settings
        yield from self.baseline.stages(data, settings.tag_rank)
        ratings = data.matrix()
        baseline = self.baseline(data.rows.users, data.rows.items)
        self.units.fit(ratings.values, baseline)
        # Ratings are lopsided if most are equal. The baseline's input to each level then needs refitting.
        if self.sizes.is_lopsided and isinstance(self.units, SoftmaxUnits):
            self.units.calibrate(baseline)
        self._require_memory(data.device)  # again, now that the number of rating levels is known
        if settings.trust:
            assert data.trust is not None
            friends = trusted_friends(
                data.trust, data.n_users, settings.trust_horizon, settings.trust_threshold, settings.friends
            )
            self.friends.store(blend_weights(friends, ratings.degrees(), settings.friend_weight))
        if earlier and earlier.model.units.n_channels != self.units.n_channels:
            earlier = None  # the rating levels have changed, so its weights do not fit
        for orientation, machine in self.machines.items():
            machine.initialize(self.units.n_channels)
            if earlier:
                # This is each visible unit's index in the earlier model, if that model had it.
                old_indices = earlier.items if orientation == "user" else earlier.users
                machine.copy_parameters(earlier.model.machines[orientation], old_indices)
        user_cases = self._user_cases(data, ratings, baseline)
        # An outdated model saw too little of this data to shorten the training.
        is_warm = earlier is not None and not earlier.is_outdated
        yield ContrastiveDivergence(self.machines, self.units, user_cases, settings, is_warm)

    def _user_cases(self, data: TrainingData, ratings: SparseRows, baseline: Tensor) -> CaseMatrices:
        """Return the (n_users, n_items) matrices to train on: ratings, with any pseudo-ratings, and flags."""
        settings = self.settings
        flags = [] if settings.condition == "none" else [ratings]
        if settings.condition == "rated_and_tagged":
            assert data.tags is not None
            flags.append(count_matrix(data.tags.users, data.tags.items, data.shape))
        if settings.pseudo_ratings == "min_max":
            pseudo = min_max_ratings(data, settings.pseudo_per_user)
            assert pseudo.ratings is not None
            users = torch.cat([data.rows.users, pseudo.users])
            items = torch.cat([data.rows.items, pseudo.items])
            ratings = SparseRows.from_pairs(
                users, items, torch.cat([ratings.values, pseudo.ratings]), data.shape
            )
            baseline = self.baseline(ratings.entry_rows(), ratings.columns)
        return CaseMatrices(ratings, baseline, tuple(flags))

    def _case_and_unit_vectors(self, orientation: Orientation) -> tuple[Tensor, Tensor]:
        """Return the vectors whose inner products are one machine's input a + W f to its visible units.

        The cases have [f, 1], as (1, n_cases, n_hidden + 1), where f is their hidden features. The units have
        [W, a], as (n_channels, n_units, n_hidden + 1).
        """
        machine = self.machines[orientation]
        features = machine.features[None]
        weights: Tensor = machine.weights
        # A unit's input is linear in the user's vector, so blending those vectors blends the inputs.
        if self.settings.trust and orientation == "user":
            features = self._blended_with_friends(features)
        elif self.settings.trust:
            weights = self._blended_with_friends(weights)
        case_vectors = pad(features, (0, 1), value=1.0)
        unit_vectors = torch.cat([weights, machine.visible_bias[..., None]], dim=2)
        return case_vectors, unit_vectors

    def _user_and_item_vectors(self, orientation: Orientation) -> tuple[Tensor, Tensor]:
        """Return the `_case_and_unit_vectors`, with the users' first."""
        case_vectors, unit_vectors = self._case_and_unit_vectors(orientation)
        if orientation == "user":
            return case_vectors, unit_vectors
        return unit_vectors, case_vectors

    def _blended_with_friends(self, by_user: Tensor) -> Tensor:
        """Replace each row of (n_channels, n_users, width) by a weighted mean with those of its friends."""
        friends = self.friends.matrix
        own_weights = 1 - friends.row_sums()[:, None]
        return torch.stack([own_weights * channel + friends @ channel for channel in by_user])

    def forward(self, users: Tensor, items: Tensor) -> Tensor:
        n_channels = self.units.n_channels
        vectors = [self._user_and_item_vectors(orientation) for orientation in self.machines]
        scores = []
        for tile in tiles(users.shape[0], _BYTES_PER_PAIR_CHANNEL * n_channels, users.device):
            inputs = (
                _pair_inputs(user_vectors, users[tile], item_vectors, items[tile], n_channels)
                for user_vectors, item_vectors in vectors
            )
            scores.append(self._mean_rating(self.baseline(users[tile], items[tile]), inputs))
        return torch.cat(scores)

    def score_users(self, users: Tensor) -> Tensor:
        vectors = [self._user_and_item_vectors(orientation) for orientation in self.machines]
        user_vectors = [of_all_users[:, users] for of_all_users, _ in vectors]
        item_vectors = [of_all_items for _, of_all_items in vectors]
        return self._score_all_items(self.baseline.user_vectors(users), user_vectors, item_vectors)

    def score_histories(self, histories: SparseRows) -> Tensor:
        """Score new users. Each is a new case of the user machine, and a new unit of the item machine."""
        settings = self.settings
        baseline_vectors, baseline = self.baseline.fold_in(histories)
        flags = () if settings.condition == "none" else (histories,)
        batch = CaseBatch(CaseMatrices(histories, baseline, flags), settings.normalize)
        user_vectors = []
        for orientation, machine in self.machines.items():
            if orientation == "user":
                vectors = pad(machine.infer_features(batch, self.units), (0, 1), value=1.0)[None]
            else:
                vectors = machine.fit_new_units(histories, baseline, self.units, settings.weight_decay)
            user_vectors.append(vectors)
        item_vectors = [self._user_and_item_vectors(orientation)[1] for orientation in self.machines]
        return self._score_all_items(baseline_vectors, user_vectors, item_vectors)

    def _score_all_items(
        self, baseline_users: Tensor, user_vectors: Sequence[Tensor], item_vectors: Sequence[Tensor]
    ) -> Tensor:
        """Return (n, n_items) scores, from n users' vectors for the baseline and each machine's vectors."""
        baseline_items = self.baseline.item_vectors()
        if isinstance(self.units, RealUnits):  # the score is linear in each term, so one product gives it
            rating_per_input = self._rating_per_input()
            left = torch.cat([baseline_users, *(user[0] * rating_per_input for user in user_vectors)], dim=1)
            right = torch.cat([baseline_items, *(item[0] for item in item_vectors)], dim=1)
            return left @ right.T
        scores = baseline_users @ baseline_items.T
        bytes_per_item = _BYTES_PER_CELL_CHANNEL * self.units.n_channels * len(scores)
        for tile in tiles(len(baseline_items), bytes_per_item, scores.device):
            inputs = (user @ item[:, tile].mT for user, item in zip(user_vectors, item_vectors, strict=True))
            scores[:, tile] = self._mean_rating(scores[:, tile], inputs)
        return scores

    def _mean_rating(self, baseline: Tensor, inputs_by_machine: Iterable[Tensor]) -> Tensor:
        """Average the machines' expected ratings. It overwrites each (n_channels, *baseline.shape) input."""
        units = self.units
        baseline_input = units.baseline_input(baseline)
        ratings = [units.decode(units.mean(inputs.add_(baseline_input))) for inputs in inputs_by_machine]
        return torch.stack(ratings).mean(dim=0)

    def _rating_per_input(self) -> Tensor:
        """Return how much the score rises when one machine's input to a real unit rises by 1."""
        # A real unit's value is the rating divided by `spread`, the noise's standard deviation.
        return self.units.spread / len(self.machines)

    def item_vectors(self) -> Tensor:
        """Join each item's weights in the user machine to its hidden features in the item machine.

        Each of the two parts is centred and scaled to the same norm, so that they count equally in a cosine.
        """
        parts = [
            self.units.decode(machine.weights) if orientation == "user" else machine.features
            for orientation, machine in self.machines.items()
        ]
        centred = [part - part.mean(dim=0) for part in parts]
        return torch.cat([part / part.norm().clamp(min=1e-12) for part in centred], dim=1)

    def tables(self, scale: Scale) -> dict[str, Table]:
        """Return the parameters for export. `scale` converts standardized ratings to the original ones."""
        tables = self.baseline.tables(scale)
        for orientation, machine in self.machines.items():
            case_vectors, unit_vectors = self._case_and_unit_vectors(orientation)
            tables[_CASE_TABLE[orientation]]["hidden"] = case_vectors[0, :, :-1]
            unit_table = tables[_UNIT_TABLE[orientation]]
            weights = unit_vectors[..., :-1]
            bias = unit_vectors[..., -1]
            if isinstance(self.units, RealUnits):
                unit_table["bias"] = unit_table["bias"] + bias[0] * self._rating_per_input() * scale.std
                unit_table["weights"] = weights[0] * self._rating_per_input() * scale.std
            else:
                unit_table["level_bias"] = bias.T
                unit_table["weights"] = weights.transpose(0, 1).flatten(1)
            for kind, flag_weights in zip(("rated", "tagged"), machine.flag_weights, strict=False):
                unit_table[f"{kind}_flags"] = flag_weights
            tables[f"{orientation}_machine"] = {"hidden_bias": machine.hidden_bias}
        if isinstance(self.units, SoftmaxUnits):
            # Each level's input is a linear function of the baseline.
            intercepts, slopes = self.units.baseline_line()
            ratings = scale.unstandardize(self.units.levels).float()
            tables["levels"] = {"rating": ratings, "intercept": intercepts, "slope": slopes / scale.std}
        return tables

    def charts(self) -> dict[str, Chart]:
        charts = {}
        for orientation, machine in self.machines.items():
            weights = self.units.decode(machine.weights)  # (n_units, n_hidden)
            strongest = weights.norm(dim=1).topk(min(_MAX_CHARTED_UNITS, len(weights))).indices
            label = f"{_UNIT_TABLE[orientation]} with the largest weights"
            charts[f"{orientation}_weights"] = Chart("image", weights[strongest], "hidden unit", label)
            stds = machine.features.std(dim=0, correction=0).sort(descending=True).values
            label = f"sd over {orientation}s"
            charts[f"{orientation}_hidden_spread"] = Chart("bars", stds, "hidden unit", label)
        return charts


def _visible_units(settings: RBMSettings) -> VisibleUnits:
    if settings.visible == "softmax":
        return SoftmaxUnits()
    return RealUnits(noisy=settings.visible == "gaussian")


def _pair_inputs(
    user_vectors: Tensor, users: Tensor, item_vectors: Tensor, items: Tensor, n_channels: int
) -> Tensor:
    """Return the (n_channels, n) inner products of n pairs. A side with one channel uses it for all."""
    user_vectors = user_vectors.expand(n_channels, -1, -1)
    item_vectors = item_vectors.expand(n_channels, -1, -1)
    return torch.stack([pair_dots(user_vectors[k], users, item_vectors[k], items) for k in range(n_channels)])


def _formula(settings: RBMSettings) -> str:
    """Describe, for export.json, how a score follows from the exported tables."""
    roles = [(_CASE_TABLE[orientation], _UNIT_TABLE[orientation]) for orientation in settings.orientations]
    baseline = "users.bias + items.bias"
    if settings.pseudo_ratings == "calibrated":
        baseline += " + dot(users.tags, items.tags)"
    if settings.visible != "softmax":
        products = [f"dot({cases}.hidden, {units}.weights)" for cases, units in roles]
        return " + ".join(["global_mean", baseline, *products])
    machines = " and ".join(f"(cases={cases}, units={units})" for cases, units in roles)
    return (
        f"the mean, over {machines}, of sum_k levels.rating[k] * softmax_k(levels.intercept[k] + "
        f"levels.slope[k] * ({baseline}) + units.level_bias[k] + dot(cases.hidden, block k of units.weights))"
    )
