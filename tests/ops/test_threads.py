import threading
from concurrent.futures import ThreadPoolExecutor
from threading import Barrier, get_ident

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from recmodels.ops.memory import CPU
from recmodels.ops.threads import map_tiles, on_each_thread
from recmodels.ops.tiles import budget, tile_budget, uneven_tiles


@pytest.fixture
def two_threads():
    before = torch.get_num_threads()
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(before)


def test_workers_have_the_callers_settings_and_leave_them(two_threads):
    def job(tile):
        return tile, budget(CPU), torch.is_grad_enabled(), torch.get_num_threads(), threading.get_ident()

    with tile_budget(77):
        results = map_tiles(job, range(9), CPU)
    assert [result[:4] for result in results] == [(tile, 77, False, 1) for tile in range(9)]
    assert threading.get_ident() not in {result[4] for result in results}
    with ThreadPoolExecutor(1) as later:
        assert torch.get_num_threads() == later.submit(torch.get_num_threads).result() == 2


def test_a_tiles_error_reaches_the_caller(two_threads):
    with pytest.raises(ZeroDivisionError):
        map_tiles(lambda tile: 1 / (tile - 5), range(9), CPU)


@given(st.lists(st.integers(0, 30)), st.integers(1, 100))
def test_uneven_tiles_cover_the_rows_within_the_budget(sizes, room):
    with tile_budget(2 * room):
        parts = [sizes[tile] for tile in uneven_tiles(torch.tensor(sizes, dtype=torch.long), 2, CPU)]
    assert [size for part in parts for size in part] == sizes
    assert all(len(part) == 1 or sum(part) <= room for part in parts)


def test_each_thread_of_a_team_works_and_a_failure_reaches_the_caller():
    everyone_is_there, threads = Barrier(3, timeout=30), set()

    def work():
        everyone_is_there.wait()
        threads.add(get_ident())

    on_each_thread(work, 3)
    assert len(threads) == 3
    with pytest.raises(ZeroDivisionError):
        on_each_thread(lambda: 1 / 0, 2)
