"""The sparse matrix that all models share."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.nn.functional import embedding_bag, pad

from recmodels.ops import compiled
from recmodels.ops.host_copies import host_copy, is_on_host
from recmodels.ops.kernels import Kernel, is_tracked
from recmodels.ops.segments import Segments
from recmodels.ops.tiles import tiles

Plan = TypeVar("Plan")

# Halving a table pays on a CPU once it outgrows the cache, and on a GPU once its reading outlasts a launch.
_HALVED_FROM_BYTES, _HALVED_FROM_ENTRIES = 2**24, 10**6
_MANY_ENTRIES = 10_000
_HAS_QUICK_HALVES = torch.backends.cpu.get_cpu_capability().startswith("AVX")

with warnings.catch_warnings(action="ignore"):  # the first sparse tensor announces that they are in beta
    torch.eye(1).to_sparse_csr()


@dataclass(frozen=True, eq=False)
class SparseRows:
    """A CSR matrix in which a stored zero is a value, not a gap. Treat its tensors as read-only."""

    offsets: Tensor  # int32; row r holds entries offsets[r]:offsets[r + 1]
    columns: Tensor  # int32
    values: Tensor
    n_columns: int
    plans: dict[Hashable, Any] = field(default_factory=dict, repr=False)

    def planned(self, key: Hashable, plan: Callable[[], Plan]) -> Plan:
        """Remember what follows from where the entries are, so that only the first step waits for a GPU."""
        if key not in self.plans:
            self.plans[key] = plan()
        return self.plans[key]

    def host_offsets(self) -> Tensor:
        return self.planned("host offsets", lambda: host_copy(self.offsets))

    def to(self, device: torch.device | str) -> SparseRows:
        columns = self.columns.to(device)
        values = columns if self.values is self.columns else self.values.to(device)
        return SparseRows(self.offsets.to(device), columns, values, self.n_columns)

    @classmethod
    def from_pairs(
        cls, rows: Tensor, columns: Tensor, values: Tensor | None, shape: tuple[int, int]
    ) -> SparseRows:
        """Build from distinct (row, column) pairs in any order. Without `values`, every entry is 1."""
        order = (rows.long() * shape[1] + columns).argsort(stable=True)
        values = torch.ones(len(rows), device=rows.device) if values is None else values[order]
        offsets = offsets_of(torch.bincount(rows, minlength=shape[0]))
        return cls(offsets, columns[order].int(), values, shape[1])

    @classmethod
    def one_row(cls, columns: Tensor, n_columns: int) -> SparseRows:
        """For sorting or summing by `columns`, which may repeat, and which also stand for the values."""
        return cls(columns.new_tensor([0, len(columns)]), columns, columns, n_columns)

    @property
    def n_rows(self) -> int:
        return self.offsets.shape[0] - 1

    @property
    def n_entries(self) -> int:
        return self.columns.shape[0]

    @property
    def shape(self) -> tuple[int, int]:
        return self.n_rows, self.n_columns

    @property
    def device(self) -> torch.device:
        return self.values.device

    def parts(self) -> tuple[Tensor, Tensor, Tensor]:
        return self.offsets, self.columns, self.values

    def degrees(self) -> Tensor:
        """The number of entries in each row."""
        return self.offsets.diff()

    def entry_rows(self) -> Tensor:
        """The row of each entry."""
        if self.n_rows == 1:
            return self.columns.new_zeros(self.n_entries, dtype=torch.int64)
        return self.at_entries(torch.arange(self.n_rows, device=self.device))

    def at_entries(self, by_row: Tensor) -> Tensor:
        """Each row's value, once for each of its entries."""
        if by_row.is_cpu and self.n_entries > _MANY_ENTRIES and not is_tracked(by_row):
            # PyTorch would first list each entry's row, which takes five times as long.
            return torch.from_numpy(by_row.numpy(force=True).repeat(self.degrees().numpy()))
        return by_row.repeat_interleave(self.degrees(), output_size=self.n_entries)

    def with_values(self, values: Tensor) -> SparseRows:
        return SparseRows(self.offsets, self.columns, values, self.n_columns, self.plans)

    def with_blank_rows(self, n_rows: int) -> SparseRows:
        """Followed by rows with no entry, up to `n_rows` in all."""
        offsets = pad(self.offsets, (0, n_rows - self.n_rows), value=self.n_entries)
        return SparseRows(offsets, self.columns, self.values, self.n_columns)

    def flags(self) -> SparseRows:
        """The same entries, each set to 1."""
        return self.with_values(torch.ones_like(self.values))

    def numbered(self) -> SparseRows:
        """The same entries, each set to its position: rearranged, they then say where they came from."""
        return self.with_values(torch.arange(self.n_entries, dtype=torch.int32, device=self.device))

    def transposed(self) -> SparseRows:
        offsets = offsets_of(torch.bincount(self.columns, minlength=self.n_columns))
        if self.values.is_cpu and not is_tracked(self.values) and compiled.pays(self.n_entries):
            rows, values = self.columns.new_empty(self.n_entries), self.values.new_empty(self.n_entries)
            compiled.over_rows("gather.transpose", 1, *self.parts(), offsets.clone(), rows, values)
            return SparseRows(offsets, rows, values, self.n_rows)
        order = self.columns.argsort(stable=True)
        return SparseRows(offsets, self.entry_rows().int()[order], self.values[order], self.n_rows)

    def __getitem__(self, rows: slice | Tensor) -> SparseRows:
        """The given rows, in the given order. A slice copies no entries."""
        if isinstance(rows, slice) and len(range(*rows.indices(self.n_rows))) == self.n_rows:
            return self
        entries, offsets, plans = self._entries_of(rows)
        columns, values = take(self.columns, entries), take(self.values, entries)
        return SparseRows(offsets, columns, values, self.n_columns, plans)

    def fill_rows(self, rows: Tensor, columns: Tensor, values: Tensor) -> None:
        """Write the entries of some rows, one row after another, into a matrix that is still being built."""
        entries = self._entries_of(rows)[0]
        self.columns[entries] = columns
        self.values[entries] = values

    def _entries_of(self, rows: slice | Tensor) -> tuple[slice | Tensor, Tensor, dict[Hashable, Any]]:
        """The positions of some rows' entries; and the offsets and the plans of a matrix of those rows.

        On a GPU it waits for the device, unless the rows have a host copy.
        """
        if isinstance(rows, slice):
            start, stop, _ = rows.indices(self.n_rows)
            return self.planned(("rows", start, stop), lambda: self._stretch(start, stop))
        if rows.shape[0] == 1 and is_on_host(rows):  # as in most requests
            row = int(host_copy(rows))
            first, last = self.host_offsets()[row : row + 2].tolist()
            return slice(first, last), self.offsets[row : row + 2] - first, {}
        starts = self.offsets[rows]
        degrees = self.offsets[rows + 1] - starts
        if rows.is_cpu or not is_on_host(rows):
            count = int(degrees.sum())
        else:
            host_offsets, host_rows = self.host_offsets(), host_copy(rows)
            count = int((host_offsets[host_rows + 1] - host_offsets[host_rows]).sum())
        offsets = offsets_of(degrees)
        entries = torch.repeat_interleave(starts - offsets[:-1], degrees, output_size=count)
        return entries.add_(torch.arange(count, device=self.device, dtype=entries.dtype)), offsets, {}

    def _stretch(self, start: int, stop: int) -> tuple[slice, Tensor, dict[Hashable, Any]]:
        """The entries of consecutive rows, their offsets, and their first plan."""
        on_host = self.host_offsets()[start : stop + 1]
        first, last = int(on_host[0]), int(on_host[-1])
        return slice(first, last), self.offsets[start : stop + 1] - first, {"host offsets": on_host - first}

    def has(self, rows: Tensor, columns: Tensor) -> Tensor:
        """Whether each cell has an entry. Columns must ascend within a row; a negative index has none."""
        return self.find(rows, columns)[0]

    def values_at(self, rows: Tensor, columns: Tensor) -> Tensor:
        """Each cell's value, or NaN unless the matrix `has` it."""
        is_stored, positions = self.find(rows, columns)
        if not self.n_entries:
            return self.values.new_full(is_stored.shape, torch.nan)
        return self.values.take(positions).masked_fill_(~is_stored, torch.nan)

    def find(self, rows: Tensor, columns: Tensor) -> tuple[Tensor, Tensor]:
        """Whether each cell has an entry; and if so its position among the entries, or else any position."""
        wanted = torch.add(columns, rows.long(), alpha=self.n_columns)
        if not self.n_entries:
            return torch.zeros_like(wanted, dtype=torch.bool), torch.zeros_like(wanted)
        keys = torch.add(self.columns, self.entry_rows(), alpha=self.n_columns)
        positions = torch.searchsorted(keys, wanted).clamp_(max=self.n_entries - 1)
        return (keys.take(positions) == wanted) & (rows >= 0) & (columns >= 0), positions

    def where(self, kept: Tensor) -> SparseRows:
        """Only the entries at which `kept` is true."""
        offsets = offsets_of(kept)[self.offsets]
        positions = kept.nonzero()[:, 0]
        return SparseRows(
            offsets, take(self.columns, positions), take(self.values, positions), self.n_columns
        )

    def dense(self) -> Tensor:
        """Every cell, with gaps as 0. Meant for a tile: `matrix[rows].dense()`."""
        cells = self.values.new_zeros(self.shape)
        cells[self.entry_rows(), self.columns] = self.values
        return cells

    def __matmul__(self, dense: Tensor) -> Tensor:
        """The product with an (n_columns, width) matrix."""
        if not dense.shape[1]:
            return dense.new_zeros(self.n_rows, 0)
        is_fused = not is_tracked(self.values) and _PRODUCT.runs_on(dense)
        return (_PRODUCT if is_fused else _product)(self, dense)

    def mixed_precision_product(self, dense: Tensor) -> Tensor:
        """`self @ dense`, for iterations that mend their errors. A large one reads `dense` as bfloat16."""
        if self.n_entries < _HALVED_FROM_ENTRIES or dense.dtype != torch.float32:
            return self @ dense
        if _PRODUCT.runs_on(dense, halved=True):
            return _PRODUCT(self, dense, halved=True)
        if dense.is_cpu and dense.nbytes >= _HALVED_FROM_BYTES and _HAS_QUICK_HALVES:
            return bag_sums(self.columns, self.offsets, dense.bfloat16(), self.values.bfloat16()).float()
        return self @ dense

    def row_sums(self, entries: Tensor | None = None) -> Tensor:
        """Sum a value per entry, by default the stored one, over each row."""
        entries = self.values if entries is None else entries
        return torch.segment_reduce(entries, "sum", offsets=self.offsets, unsafe=True)

    def row_sums_of(self, by_column: Tensor) -> Tensor:
        """For each row, the sum of a value per column over the columns in which it has an entry."""
        if by_column.is_cpu:  # in one pass
            return bag_sums(self.columns, self.offsets, by_column[:, None])[:, 0]
        return self.row_sums(by_column.index_select(0, self.columns))

    def column_sums(self, entries: Tensor) -> Tensor:
        """As `row_sums`, over each column. A GPU would add in no fixed order, so there they are sorted."""
        if entries.is_cpu:
            return entries.new_zeros(self.n_columns).index_add_(0, self.columns, entries)
        order, segments = self.planned("by column", self._by_column)
        return segments.sums(entries.index_select(0, order))

    def _by_column(self) -> tuple[Tensor, Segments]:
        """The order that sorts the entries by column, and each column's segment of it."""
        positions = self.numbered().transposed()
        return positions.values, Segments.of(positions.offsets)

    def sampled_product(self, left: Tensor, right: Tensor) -> Tensor:
        """`left @ right.T` at the stored entries only. No gradient flows through it."""
        if not (self.n_entries and left.shape[1]) or _PAIR_DOTS.runs_on(left):
            return pair_dots(left, self.entry_rows(), right, self.columns)
        if compiled.pays(self.n_entries, left, right):
            dots, tables = left.new_empty(self.n_entries), map(compiled.padded, (left, right))
            compiled.over_rows("gather.sampled_products", self.offsets, *self.parts()[:2], *tables, dots)
            return dots
        zeros = left.new_zeros(self.n_entries)
        pattern = torch.sparse_csr_tensor(
            self.offsets, self.columns, zeros, self.shape, check_invariants=False
        )
        return torch.sparse.sampled_addmm(
            pattern, left.detach().contiguous(), right.detach().contiguous().T
        ).values()


def take(vector: Tensor, positions: slice | Tensor) -> Tensor:
    """`vector[positions]`. For a tensor of positions, `index_select` is about twice as quick."""
    return vector[positions] if isinstance(positions, slice) else vector.index_select(0, positions)


def offsets_of(degrees: Tensor) -> Tensor:
    return pad(degrees.cumsum(0), (1, 0)).int()


def side_by_side(matrices: list[SparseRows]) -> SparseRows:
    starts = [0, *accumulate(matrix.n_columns for matrix in matrices)]
    return SparseRows.from_pairs(
        torch.cat([matrix.entry_rows() for matrix in matrices]),
        torch.cat([matrix.columns + start for matrix, start in zip(matrices, starts, strict=False)]),
        torch.cat([matrix.values for matrix in matrices]),
        (matrices[0].n_rows, starts[-1]),
    )


def bag_sums(indices: Tensor, offsets: Tensor, table: Tensor, weights: Tensor | None = None) -> Tensor:
    """For each stretch of `indices`, the weighted sum of those rows of `table`."""
    return embedding_bag(
        indices, table.contiguous(), offsets, mode="sum", per_sample_weights=weights, include_last_offset=True
    )


def _product(matrix: SparseRows, dense: Tensor, halved: bool = False) -> Tensor:
    return bag_sums(
        matrix.columns, matrix.offsets, dense.bfloat16().float() if halved else dense, matrix.values
    )


def pair_dots(left: Tensor, left_rows: Tensor, right: Tensor, right_rows: Tensor) -> Tensor:
    """`left[left_rows[n]] . right[right_rows[n]]` for each n."""
    is_fused = not is_tracked(right) and _PAIR_DOTS.runs_on(left)
    return (_PAIR_DOTS if is_fused else _pair_dots)(left, left_rows, right, right_rows)


def _pair_dots(left: Tensor, left_rows: Tensor, right: Tensor, right_rows: Tensor) -> Tensor:
    return torch.cat(
        [
            torch.linalg.vecdot(
                left.index_select(0, left_rows[tile]), right.index_select(0, right_rows[tile])
            )
            for tile in tiles(left_rows.shape[0], 48 * left.shape[1], left.device)
        ]
    )


def ragged_example(n_rows: int, width: int, generator: torch.Generator) -> tuple[SparseRows, Tensor]:
    """A matrix and a table for its columns. The first row is empty, and a kernel must cut the last."""
    degrees, n_columns = torch.randint(60, (n_rows,), generator=generator), max(1100, n_rows // 4)
    degrees[0], degrees[-1] = 0, 2100
    count = int(degrees.sum())
    columns = torch.randint(n_columns, (count,), generator=generator, dtype=torch.int32)
    matrix = SparseRows(offsets_of(degrees), columns, torch.randn(count, generator=generator), n_columns)
    return matrix, torch.randn(n_columns, width, generator=generator)


def _pair_dots_example(n_rows: int, width: int, generator: torch.Generator) -> tuple[Tensor, ...]:
    left, right = torch.randn(2, n_rows, width, generator=generator)
    left_rows, right_rows = torch.randint(n_rows, (2, 50 * n_rows), generator=generator)
    return left, left_rows, right, right_rows


_PRODUCT = Kernel("sparse product", "gather.row_sums", _product, ragged_example)
_PAIR_DOTS = Kernel("dot products of pairs", "gather.pair_dots", _pair_dots, _pair_dots_example)
