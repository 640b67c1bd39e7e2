"""The hybrid model's settings."""

from typing import TYPE_CHECKING, Any

from recmodels.errors import require
from recmodels.settings import Settings, setting

if TYPE_CHECKING:
    from recmodels.models.registry import Recipe

Source = str | dict[str, Any]  # a preset's name, or settings with a `name`


def source_recipe(source: Source) -> "Recipe":
    from recmodels.models.registry import Recipe, family_class, recipe  # which imports the hybrid

    settings: dict[str, Any] = {"name": source} if isinstance(source, str) else dict(source)
    name = settings.pop("name", "")
    require(name and isinstance(name, str), f"A source needs a name, and {source} has none.")
    if "family" not in settings:
        return recipe(name, **settings)
    family = family_class(settings.pop("family"))
    return Recipe(name, family, family.Settings(**settings))


class HybridSettings(Settings):
    sources: list[Source] = setting(
        [], "Further models whose scores are signals: presets or registered names, or settings with a `name`."
    )
    rank: int = setting(
        256,
        "Most singular vectors in the taste signal; broad taste takes a quarter.",
        ge=1,
        search=[64, 128, 256, 512],
    )
    links_per_item: int = setting(
        500,
        "Neighbours kept per item; EASE keeps 60 % as many links, and sequences 20 %.",
        ge=1,
        search=[200, 500, 1000],
    )
    ease_penalty: float = setting(
        3.5, "L2 penalty of EASE, per item of the mean history.", gt=0, search=(0.5, 30.0)
    )
    ease_sources: int = setting(
        3000, "Only this many of the most popular items predict others in EASE.", ge=1
    )
    held_out: float = setting(
        0.2, "Share of rows held out to learn the ranker; 0 keeps fixed weights.", ge=0, le=0.5
    )
    held_out_users: int = setting(
        4000,
        "Most users whose lists the ranker learns from; for a next item, eight times as many lists.",
        ge=1,
    )
    network_epochs: int = setting(
        6, "Passes of the ranker's network over its lists; 0 keeps to linear weights.", ge=0
    )
    content: bool = setting(True, "Whether items' titles, text, attributes and vectors are signals.")
    shrinkage: float = setting(
        3.0, "L2 penalty that draws the weights to the fixed ones.", gt=0, search=(0.3, 30.0)
    )
    liking: float = setting(
        0.0,
        "Weight of a rating model's log P(liked). Above 0, the other signals predict any pick, liked or not.",
        ge=0,
        search=(0.0, 3.0),
    )

    def model_post_init(self, context: object) -> None:
        names = [source_recipe(source).name for source in self.sources]
        require(len(set(names)) == len(names), f"Each source may be named once, not as in {names}.")

    @property
    def needs(self) -> set[str]:
        return set().union(*(source_recipe(source).needs for source in self.sources))

    @property
    def side_tables(self) -> set[str]:
        own = {"events", *(("attributes", "text") if self.content else ())}
        return own.union(*(source_recipe(source).settings.side_tables for source in self.sources))
