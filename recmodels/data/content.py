"""Builds content vectors from items' titles and attributes. Their cosines measure how alike items are."""

import unicodedata

import numpy as np
import pandas as pd
import torch

from recmodels.data.attribute_types import types_of
from recmodels.data.attributes import align_to_ids, concatenate_blocks, encode
from recmodels.data.catalogue import Catalogue
from recmodels.data.indexed import Content
from recmodels.ops.sparse import SparseRows

_MAX_TERMS = 50_000  # The vocabulary keeps this many of the commonest terms.
# Thai, Lao, Tibetan, Myanmar, Khmer, kana and Han put no spaces between words.
_UNSPACED = "\u0e00-\u0fff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff\uf900-\ufaff"
_VOWEL_SIGNS = "\u0300-\u036f\u0591-\u05c7\u064b-\u0670\u0900-\u0963\u0966-\u0dff"  # \w leaves these out.
_LETTER = f"(?:(?![{_UNSPACED}])[\\w{_VOWEL_SIGNS}])"
# A term is a word or, in the unspaced scripts, a pair of letters or a lone one.
# The lookahead lets pairs overlap.
_TERM = f"(?=((?<!{_LETTER}){_LETTER}+|[{_UNSPACED}]{{2}}|(?<![{_UNSPACED}])[{_UNSPACED}]))"


def item_content(catalogue: Catalogue, n_trained: int) -> Content:
    """Return every item's unit vectors by kind of content, and its encoded attributes without IDF weights.

    The kinds are "text", "vectors" for attributes that are embeddings, and "attributes" for the others.
    IDF weights and encodings are fitted to the first `n_trained` items.
    """
    table = align_to_ids(catalogue.item_attributes, catalogue.items)
    rows = {}
    text = tfidf_rows(item_texts(table, catalogue.titles), n_trained)
    if text is not None:
        rows["text"] = text
    # A block holds the columns that encode one attribute.
    blocks = [] if table is None else encode(table, np.arange(len(table)) < n_trained)[0]
    features = concatenate_blocks(blocks) if blocks else None
    for name, is_vector in ("attributes", False), ("vectors", True):
        selected = [block for block in blocks if block.is_vector == is_vector]
        if selected:
            rows[name] = _idf_weighted(concatenate_blocks(selected), n_trained)
    return Content(rows, features)


def item_texts(table: pd.DataFrame | None, titles: list[str] | None) -> list[str]:
    """Join each item's title and the text attributes that models learn from. With neither, return []."""
    columns = [] if titles is None else [titles]
    if table is not None:
        for name, attribute in types_of(table).items():
            if attribute.kind == "text" and attribute.is_feature:
                columns.append(table[name].fillna("").tolist())
    return [" ".join(cells) for cells in zip(*columns, strict=True)]


def tfidf_rows(texts: list[str], n_trained: int) -> SparseRows | None:
    """Return a (texts, terms) TF-IDF matrix, with the document frequencies of the first `n_trained` texts.

    If those have no word, return None.
    """
    if not any(any(map(str.isalnum, text)) for text in texts[:n_trained]):
        return None
    from sklearn.feature_extraction.text import CountVectorizer, TfidfTransformer  # This is slow to import.

    counts = CountVectorizer(
        preprocessor=lambda text: unicodedata.normalize("NFKC", text).casefold(),
        token_pattern=_TERM,
        max_features=_MAX_TERMS,
        dtype=np.float32,
    ).fit_transform(texts)
    matrix = TfidfTransformer(sublinear_tf=True).fit(counts[:n_trained]).transform(counts).astype(np.float32)
    offsets = torch.from_numpy(matrix.indptr).int()
    columns = torch.from_numpy(matrix.indices).int()
    return SparseRows(offsets, columns, torch.from_numpy(matrix.data), matrix.shape[1])


def _idf_weighted(matrix: SparseRows, n_trained: int) -> SparseRows:
    """Weight the columns by scikit-learn's smoothed IDF, so that rare ones count more, and normalize rows."""
    counts = torch.bincount(matrix[:n_trained].columns, minlength=matrix.n_columns)
    idf = 1 + ((1 + n_trained) / (1 + counts)).log()
    values = matrix.values * idf[matrix.columns]
    norms = matrix.row_sums(values.square()).sqrt().clamp(min=1e-12)
    norm_of_each_entry = matrix.at_entries(norms)
    return matrix.with_values(values / norm_of_each_entry)
