"""Sums by segment are right, and waste neither a block on a short segment nor wait for one thread."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import recmodels
from recmodels.ops import segments
from recmodels.ops.segments import Segments
from recmodels.ops.sparse import SparseRows, offsets_of


@pytest.fixture
def reductions(monkeypatch):
    """For each call of `segment_reduce`, whether a segment gets a block of threads, and their lengths."""
    calls, reduce = [], torch.segment_reduce

    def spy(data, *arguments, offsets, **options):
        calls.append((data.ndim == 1, offsets.diff().cpu()))
        return reduce(data, *arguments, offsets=offsets, **options)

    monkeypatch.setattr(torch, "segment_reduce", spy)
    return calls


@given(st.lists(st.integers(0, 3) | st.integers(0, 600)), st.sampled_from([4, 1024]))
def test_sums_match_float64(lengths, max_piece_length):
    entries = torch.randn(sum(lengths))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(segments, "_MAX_PIECE_LENGTH", max_piece_length)
        found = Segments.of(offsets_of(torch.tensor(lengths, dtype=torch.long))).sums(entries)
    expected = [float(part.sum()) for part in entries.double().split(lengths)]
    assert found.tolist() == pytest.approx(expected, abs=1e-3)


def test_a_bulk_import_among_short_segments_is_summed_in_pieces(reductions):
    lengths = torch.tensor([*[1] * 5000, 100_000, *[2] * 5000])
    assert torch.equal(Segments.of(offsets_of(lengths)).sums(torch.ones(int(lengths.sum()))), lengths.float())
    assert not any(has_blocks for has_blocks, _ in reductions)
    assert max(lengths.max() for _, lengths in reductions) <= 1024


def test_long_segments_keep_their_blocks(reductions):
    Segments.of(offsets_of(torch.full((5,), 3000))).sums(torch.ones(15_000))
    assert [has_blocks for has_blocks, _ in reductions] == [True]


@pytest.mark.cuda
def test_column_sums_on_a_gpu_match_the_cpus():
    columns = torch.cat([torch.randint(3000, (4000,)), torch.full((3000,), 7)]).int()
    matrix, entries = SparseRows.one_row(columns, 3001), torch.randn(7000)
    found = matrix.to("cuda").column_sums(entries.to("cuda")).cpu()
    torch.testing.assert_close(found, matrix.column_sums(entries), atol=1e-3, rtol=1e-4)


@pytest.mark.cuda
def test_the_time_terms_spend_no_block_on_a_short_segment(reductions):
    frame = recmodels.generate(users=20, items=60, ratings=600).to_frame()
    frame["time"] = 10**9 + frame.index // 2 * 86_400  # two ratings a day
    model = recmodels.fit("svdpp", frame, rank=2, epochs=2, exposure="none", device="cuda").model
    n_terms = len(model.factors.times.used()["user_day"].keys)
    of_terms = [has_blocks for has_blocks, lengths in reductions if len(lengths) == n_terms]
    assert of_terms
    assert not any(of_terms)
