"""Generated ratings in which users rate little, and tag in a way that shows their taste."""

import numpy as np
import pandas as pd

import recmodels
from recmodels.data.interactions import Interactions

_RANK, _TAGS = 6, 60


def generate_tagged(
    users: int = 1500,
    items: int = 500,
    ratings_each: int = 10,
    tags_each: int = 12,
    *,
    genome: bool = True,
    shuffled: bool = False,
    seed: int = 0,
) -> Interactions:
    """Users choose tags that suit them, and put each on a rated item that it describes.

    `shuffled` deals the same tag words out at random, which leaves them no meaning.
    """
    random = np.random.default_rng(seed)
    tastes, traits, meanings = (random.normal(0, _RANK**-0.25, (n, _RANK)) for n in (users, items, _TAGS))
    relevance = 1 / (1 + np.exp(1 - 2 * traits @ meanings.T))

    rated = random.random((users, items)).argsort(axis=1)[:, :ratings_each]
    user, item = np.repeat(np.arange(users), ratings_each), rated.ravel()
    biases = random.normal(0, 0.3, users)[user] + random.normal(0, 0.3, items)[item]
    score = 3 + biases + 0.7 * (tastes[user] * traits[item]).sum(axis=1) + random.normal(0, 0.6, len(user))

    def choose(log_chances: np.ndarray) -> np.ndarray:
        return (log_chances + random.gumbel(size=log_chances.shape)).argmax(axis=1)

    tagger = np.repeat(np.arange(users), tags_each)
    tag = choose(1.5 * tastes[tagger] @ meanings.T)
    tagged = rated[tagger, choose(2 * np.log(relevance[rated[tagger], tag[:, None]]))]
    tag = random.permutation(tag) if shuffled else tag

    described, by_tag = np.divmod(np.arange(relevance.size), _TAGS)
    descriptions = pd.DataFrame({"item": described, "tag": by_tag, "relevance": relevance.ravel()})
    return recmodels.read(
        pd.DataFrame({"user": user, "item": item, "rating": score.round().clip(1, 5)}),
        tags=pd.DataFrame({"user": tagger, "item": tagged, "tag": tag}),
        genome=descriptions if genome else None,
    )
