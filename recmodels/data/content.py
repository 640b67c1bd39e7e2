"""What items are like, from their titles and attributes: rows whose cosines measure likeness."""

import unicodedata

import numpy as np
import pandas as pd
import torch

from recmodels.data.attribute_types import types_of
from recmodels.data.attributes import aligned, encode, joined_blocks
from recmodels.data.catalogue import Catalogue
from recmodels.data.indexed import Content
from recmodels.ops.sparse import SparseRows

_MOST_TERMS = 50_000  # the commonest
# Thai, Lao, Tibetan, Myanmar, Khmer, kana and Han put no spaces between words.
_UNSPACED = "\u0e00-\u0fff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff\uf900-\ufaff"
_MARKS = (
    "\u0300-\u036f\u0591-\u05c7\u064b-\u0670\u0900-\u0963\u0966-\u0dff"  # vowel signs, which \w leaves out
)
# At each place where one starts: a word, or in those scripts a pair of letters or a lone one.
_WORD = f"(?:(?![{_UNSPACED}])[\\w{_MARKS}])"
_TERM = f"(?=((?<!{_WORD}){_WORD}+|[{_UNSPACED}]{{2}}|(?<![{_UNSPACED}])[{_UNSPACED}]))"


def item_content(catalogue: Catalogue, n_trained: int) -> Content:
    """Of every item of the catalogue. Terms, levels and their weights are those of the first `n_trained`."""
    rows, features = {}, None
    table = aligned(catalogue.item_attributes, catalogue.items)
    if (text := text_rows(item_texts(table, catalogue.titles), n_trained)) is not None:
        rows["text"] = text
    if table is not None and (blocks := encode(table, np.arange(len(table)) < n_trained)[0]):
        features = joined_blocks(blocks)
        for name, is_vector in ("attributes", False), ("vectors", True):
            if own := [block for block in blocks if block.is_vector == is_vector]:
                rows[name] = _weighted(joined_blocks(own), n_trained)
    return Content(rows, features)


def item_texts(table: pd.DataFrame | None, titles: list[str] | None) -> list[str]:
    """Each item's title and its attributes of the type text, joined. Empty if there are neither."""
    columns = [] if titles is None else [titles]
    for name, attribute in types_of(table).items() if table is not None else ():
        if attribute.kind == "text" and attribute.is_feature:
            columns.append(table[name].fillna("").tolist())  # type: ignore[index]
    return [" ".join(cells) for cells in zip(*columns, strict=True)]


def text_rows(texts: list[str], n_trained: int) -> SparseRows | None:
    """TF-IDF, with the document frequencies of the first `n_trained` texts. None if those have no word."""
    if not any(any(map(str.isalnum, text)) for text in texts[:n_trained]):
        return None
    from sklearn.feature_extraction.text import CountVectorizer, TfidfTransformer  # which takes a second

    counts = CountVectorizer(
        preprocessor=lambda text: unicodedata.normalize("NFKC", text).casefold(),
        token_pattern=_TERM,
        max_features=_MOST_TERMS,
        dtype=np.float32,
    ).fit_transform(texts)
    matrix = TfidfTransformer(sublinear_tf=True).fit(counts[:n_trained]).transform(counts).astype(np.float32)
    offsets, columns = (torch.from_numpy(part).int() for part in (matrix.indptr, matrix.indices))
    return SparseRows(offsets, columns, torch.from_numpy(matrix.data), matrix.shape[1])


def _weighted(matrix: SparseRows, n_trained: int) -> SparseRows:
    """Rare levels count for more, as rare words do. Rows get the length 1."""
    counts = torch.bincount(matrix[:n_trained].columns, minlength=matrix.n_columns)
    values = matrix.values * (1 + ((1 + n_trained) / (1 + counts)).log())[matrix.columns]
    lengths = matrix.row_sums(values.square()).sqrt().clamp(min=1e-12)
    return matrix.with_values(values / matrix.at_entries(lengths))
