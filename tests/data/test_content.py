"""Text as rows of TF-IDF."""

import numpy as np
import pytest
import torch

from recmodels.data.content import tfidf_rows

# The first is like the second, and has nothing in common with the third.
TITLES = {
    "latin": ["Crème BRÛLÉE torch", "crème brûlée dish", "garden hose"],
    "chinese": ["红色连衣裙夏季", "蓝色连衣裙", "不锈钢水壶"],
    "japanese": ["ワイヤレスイヤホン黒", "ｲﾔﾎﾝケース", "掃除機"],
    "thai": ["รองเท้าวิ่งผู้ชาย", "รองเท้าแตะ", "หมวก"],
    "hindi": ["लाल किताब", "नीली किताब", "काला तबला"],
    "arabic": ["كِتَاب أحمر", "كِتَاب أزرق", "قَلَم"],
    "mixed": ["iPhone15手机壳", "iphone15 case", "鞋"],
}


@pytest.mark.parametrize("script", TITLES)
def test_titles_that_share_a_word_are_alike_in_any_script(script):
    rows = tfidf_rows(TITLES[script], 3).dense()
    torch.testing.assert_close(rows.norm(dim=1), torch.ones(3))
    assert rows[0] @ rows[1] > 0.1 and rows[0] @ rows[2] == 0


def test_weights_are_tf_idf_by_the_trained_texts_and_added_ones_change_no_cosine():
    texts = ["red red hat", "red coat", "blue coat", "", "blue scarf"]
    counts = np.array(
        [[text.split().count(word) for word in ("blue", "coat", "hat", "red", "scarf")] for text in texts]
    )
    expected = (1 + np.log(counts.clip(1))) * (counts > 0) * (1 + np.log(5 / (1 + (counts[:4] > 0).sum(0))))
    expected /= np.linalg.norm(expected, axis=1, keepdims=True).clip(1e-9)
    np.testing.assert_allclose(tfidf_rows(texts, 4).dense(), expected, atol=1e-6)
    before = tfidf_rows(texts[:4], 4).dense()
    np.testing.assert_allclose(before @ before.T, expected[:4] @ expected[:4].T, atol=1e-6)


def test_texts_with_no_word_are_no_content():
    assert tfidf_rows(["", "-", "only the new item has a title"], 2) is None
