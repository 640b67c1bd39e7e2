"""The settings of the hybrid model, whose ranker learns to combine several features of each candidate item.

Among the features, `taste` and `broad_taste` are PureSVD scores. `next` says how often the item came soon
after the history's latest items, and `session` how often it came soon before or after any of them. A link is
a stored item-item weight. The ranker's fixed weights are its defaults, from before any learning, and a list
is the candidates for one held-out query. A setting's `search` gives the values or range that tuning tries.

`liking` is for a hybrid that orders the recommendations of a separate model of explicit ratings. The order is
by the hybrid's score + liking * log P(liked), where P is that model's chance of a rating above the mean.
"""

from typing import TYPE_CHECKING, Any

from recmodels.errors import require
from recmodels.settings import Settings, setting

if TYPE_CHECKING:
    from recmodels.models.registry import Recipe

Source = str | dict[str, Any]  # a model's name, or its settings with a `name` among them


def source_recipe(source: Source) -> "Recipe":
    """Return the name, the model class and the settings that an entry of `sources` stands for."""
    # The registry imports this module, so it cannot be imported at the top.
    from recmodels.models.registry import Recipe, family_class, recipe

    settings: dict[str, Any] = {"name": source} if isinstance(source, str) else dict(source)
    name = settings.pop("name", "")
    require(name and isinstance(name, str), f"A source needs a name, and {source} has none.")
    if "family" not in settings:  # A family names a model class. Without one, the model is found by its name.
        return recipe(name, **settings)
    family = family_class(settings.pop("family"))
    return Recipe(name, family, family.Settings(**settings))


class HybridSettings(Settings):
    sources: list[Source] = setting(
        [],
        "Other models whose scores become features. Each is the name of a preset or a registered model, "
        "or settings with a `name`.",
    )
    rank: int = setting(
        256,
        "The maximum number of singular vectors in the feature `taste`. `broad_taste` uses a quarter.",
        ge=1,
        search=[64, 128, 256, 512],
    )
    links_per_item: int = setting(
        500,
        "The number of neighbours that an item keeps. EASE keeps 60 % as many links, and `next` and "
        "`session` keep 20 %.",
        ge=1,
        search=[200, 500, 1000],
    )
    ease_penalty: float = setting(
        3.5, "EASE's L2 penalty, as a multiple of the mean length of a history.", gt=0, search=(0.5, 30.0)
    )
    ease_sources: int = setting(
        3000, "Only this many of the most popular items predict others in EASE.", ge=1
    )
    held_out: float = setting(
        0.2, "The fraction of rows held out to learn the ranker. 0 keeps its fixed weights.", ge=0, le=0.5
    )
    held_out_users: int = setting(
        4000,
        "The maximum number of users whose lists the ranker learns from. To predict the next basket, it "
        "learns from up to eight times as many lists.",
        ge=1,
    )
    network_epochs: int = setting(
        6, "The number of epochs for the ranker's network. 0 leaves only the linear weights.", ge=0
    )
    content: bool = setting(True, "Whether items' titles, text, attributes and vectors give features.")
    shrinkage: float = setting(
        3.0,
        "The L2 penalty that shrinks the ranker's weights towards the fixed ones.",
        gt=0,
        search=(0.3, 30.0),
    )
    liking: float = setting(
        0.0,
        "The weight of a rating model's log P(liked). Above 0, the ranker learns to predict every "
        "interaction, liked or not.",
        ge=0,
        search=(0.0, 3.0),
    )

    def model_post_init(self, context: object) -> None:
        names = [source_recipe(source).name for source in self.sources]
        require(len(set(names)) == len(names), f"Each source may be named once, not as in {names}.")

    @property
    def needs(self) -> set[str]:
        """The data that the sources require, such as ratings, times or tags."""
        return set().union(*(source_recipe(source).needs for source in self.sources))

    @property
    def side_tables(self) -> set[str]:
        """The further tables that are used if given. "events" holds the items that users browsed or saved."""
        tables = {"events", "attributes", "text"} if self.content else {"events"}
        return tables.union(*(source_recipe(source).settings.side_tables for source in self.sources))
