"""The sparse matrix that all models use, and its products.

An entry is a stored cell, and a row's degree is its number of entries.

Two kinds of kernel speed up the PyTorch code here, and are named as "module.function". `compiled` runs Numba
kernels on a CPU. A `Kernel` pairs a Triton kernel for a GPU with the PyTorch function that it must match.
"""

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
from recmodels.ops.indexing import sums_by_index, take
from recmodels.ops.kernels import Kernel, needs_gradient
from recmodels.ops.segments import Segments
from recmodels.ops.tiles import tiles

Cached = TypeVar("Cached")

# These thresholds are empirical. Reading a dense operand as bfloat16 pays on a GPU once the reading takes
# longer than a launch. On a CPU, the operand must also have outgrown the cache.
_MIN_ENTRIES_FOR_BFLOAT16 = 10**6
_MIN_BYTES_FOR_BFLOAT16 = 2**24
_MAX_ENTRIES_WITHOUT_NUMPY = 10_000  # Above this, `at_entries` is quicker through NumPy.

_CPU_HAS_FAST_BFLOAT16 = torch.backends.cpu.get_cpu_capability().startswith("AVX")
_BYTES_PER_GATHERED_VALUE = 48  # This generous estimate of working memory sets how many pairs go at once.

# The first sparse tensor of a process warns that they are in beta. This uses up that warning.
with warnings.catch_warnings(action="ignore"):
    torch.eye(1).to_sparse_csr()


@dataclass(frozen=True, eq=False)
class SparseRows:
    """A CSR matrix in which a stored zero is a value, not a gap. Treat its tensors as read-only.

    Attributes:
        offsets: (n_rows + 1,) int32. Row r holds the entries offsets[r]:offsets[r + 1].
        columns: (n_entries,) int32. The column of each entry.
        values: (n_entries,) The value of each entry.
        n_columns: The matrix's width.
        plans: The cache of `cached`. Matrices that differ only in their values use the same one.

    Example:
        >>> rows, columns = torch.tensor([[1, 0], [2, 1]])
        >>> matrix = SparseRows.from_pairs(rows, columns, torch.tensor([5.0, 3.0]), shape=(2, 3))
        >>> matrix.dense()
        tensor([[0., 3., 0.],
                [0., 0., 5.]])
    """

    offsets: Tensor
    columns: Tensor
    values: Tensor
    n_columns: int
    plans: dict[Hashable, Any] = field(default_factory=dict, repr=False)

    def cached(self, key: Hashable, compute: Callable[[], Cached]) -> Cached:
        """Return `compute()`, which must depend only on the sparsity pattern, and keep it under `key`.

        Computing such a result often waits for the GPU, which then happens only in a fit's first step.
        """
        if key not in self.plans:
            self.plans[key] = compute()
        return self.plans[key]

    def host_offsets(self) -> Tensor:
        """Return `offsets` on the CPU."""
        return self.cached("host offsets", lambda: host_copy(self.offsets))

    def to(self, device: torch.device | str) -> SparseRows:
        columns = self.columns.to(device)
        values = columns if self.values is self.columns else self.values.to(device)  # See `one_row`.
        return SparseRows(self.offsets.to(device), columns, values, self.n_columns)

    @classmethod
    def from_pairs(
        cls, rows: Tensor, columns: Tensor, values: Tensor | None, shape: tuple[int, int]
    ) -> SparseRows:
        """Build a matrix from distinct (row, column) pairs in any order. Without `values`, entries are 1."""
        n_rows, n_columns = shape
        order = (rows.long() * n_columns + columns).argsort(stable=True)
        values = torch.ones(len(rows), device=rows.device) if values is None else values[order]
        offsets = offsets_of(torch.bincount(rows, minlength=n_rows))
        return cls(offsets, columns[order].int(), values, n_columns)

    @classmethod
    def one_row(cls, columns: Tensor, n_columns: int) -> SparseRows:
        """Wrap `columns`, which may repeat, as a matrix of one row, in order to sort or sum by them.

        To save memory, the same tensor serves as the values.
        """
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
        """Return the three tensors of the CSR format."""
        return self.offsets, self.columns, self.values

    def degrees(self) -> Tensor:
        """Return the number of entries in each row, (n_rows,)."""
        return self.offsets.diff()

    def entry_rows(self) -> Tensor:
        """Return the row of each entry, (n_entries,) int64."""
        if self.n_rows == 1:
            return self.columns.new_zeros(self.n_entries, dtype=torch.int64)
        return self.at_entries(torch.arange(self.n_rows, device=self.device))

    def at_entries(self, by_row: Tensor) -> Tensor:
        """Repeat each row's value for each of its entries, which turns (n_rows,) into (n_entries,)."""
        if by_row.is_cpu and self.n_entries > _MAX_ENTRIES_WITHOUT_NUMPY and not needs_gradient(by_row):
            # PyTorch would first list each entry's row, which takes five times as long.
            return torch.from_numpy(by_row.numpy(force=True).repeat(self.degrees().numpy()))
        return by_row.repeat_interleave(self.degrees(), output_size=self.n_entries)

    def with_values(self, values: Tensor) -> SparseRows:
        """Return a matrix with the same sparsity pattern and these (n_entries,) values."""
        return SparseRows(self.offsets, self.columns, values, self.n_columns, self.plans)

    def with_empty_rows(self, n_rows: int) -> SparseRows:
        """Return the matrix with empty rows appended, so that it has `n_rows` in all."""
        offsets = pad(self.offsets, (0, n_rows - self.n_rows), value=self.n_entries)
        return SparseRows(offsets, self.columns, self.values, self.n_columns)

    def binarized(self) -> SparseRows:
        """Return the matrix with every entry set to 1."""
        return self.with_values(torch.ones_like(self.values))

    def numbered(self) -> SparseRows:
        """Return the matrix with each entry set to its position, to trace it through a rearrangement."""
        return self.with_values(torch.arange(self.n_entries, dtype=torch.int32, device=self.device))

    def transposed(self) -> SparseRows:
        """Return the transpose as a new matrix, whose columns ascend within each row."""
        offsets = offsets_of(torch.bincount(self.columns, minlength=self.n_columns))
        if self.values.is_cpu and not needs_gradient(self.values) and compiled.is_worthwhile(self.n_entries):
            rows = self.columns.new_empty(self.n_entries)
            values = self.values.new_empty(self.n_entries)
            # The work is given as 1 row, so that a single thread does all of it.
            compiled.over_rows("gather.transpose", 1, *self.parts(), offsets.clone(), rows, values)
            return SparseRows(offsets, rows, values, self.n_rows)
        order = self.columns.argsort(stable=True)
        return SparseRows(offsets, self.entry_rows().int()[order], self.values[order], self.n_rows)

    def __getitem__(self, rows: slice | Tensor) -> SparseRows:
        """Return the given rows, in the given order. A slice copies no entries."""
        if isinstance(rows, slice) and len(range(*rows.indices(self.n_rows))) == self.n_rows:
            return self
        entries, offsets, plans = self._entries_of(rows)
        columns = take(self.columns, entries)
        values = take(self.values, entries)
        return SparseRows(offsets, columns, values, self.n_columns, plans)

    def fill_rows(self, rows: Tensor, columns: Tensor, values: Tensor) -> None:
        """Write the entries of some rows, one row after another, into a matrix that is still being built."""
        entries = self._entries_of(rows)[0]
        self.columns[entries] = columns
        self.values[entries] = values

    def _entries_of(self, rows: slice | Tensor) -> tuple[slice | Tensor, Tensor, dict[Hashable, Any]]:
        """Return the positions of some rows' entries, and the `offsets` and `plans` of those rows' matrix.

        For a tensor of rows on a GPU, this waits for the device unless a copy of it is cached on the CPU.
        """
        if isinstance(rows, slice):
            start, stop, _ = rows.indices(self.n_rows)
            return self.cached(("rows", start, stop), lambda: self._entries_of_range(start, stop))
        if rows.shape[0] == 1 and is_on_host(rows):  # Most requests to a served model have one row.
            row = int(host_copy(rows))
            first_entry, end_entry = self.host_offsets()[row : row + 2].tolist()
            return slice(first_entry, end_entry), self.offsets[row : row + 2] - first_entry, {}
        starts = self.offsets[rows]
        degrees = self.offsets[rows + 1] - starts
        if rows.is_cpu or not is_on_host(rows):
            n_entries = int(degrees.sum())
        else:
            host_offsets = self.host_offsets()
            host_rows = host_copy(rows)
            n_entries = int((host_offsets[host_rows + 1] - host_offsets[host_rows]).sum())
        offsets = offsets_of(degrees)
        # An entry's old position is its new one, plus the distance by which its row has moved.
        entries = torch.repeat_interleave(starts - offsets[:-1], degrees, output_size=n_entries)
        entries.add_(torch.arange(n_entries, device=self.device, dtype=entries.dtype))
        return entries, offsets, {}

    def _entries_of_range(self, start: int, stop: int) -> tuple[slice, Tensor, dict[Hashable, Any]]:
        host_offsets = self.host_offsets()[start : stop + 1]
        first_entry = int(host_offsets[0])
        end_entry = int(host_offsets[-1])
        offsets = self.offsets[start : stop + 1] - first_entry
        return slice(first_entry, end_entry), offsets, {"host offsets": host_offsets - first_entry}

    def has(self, rows: Tensor, columns: Tensor) -> Tensor:
        """Return whether each cell has an entry. The arguments are those of `find`."""
        return self.find(rows, columns)[0]

    def values_at(self, rows: Tensor, columns: Tensor) -> Tensor:
        """Return each cell's value, or NaN if it has no entry. The arguments are those of `find`."""
        is_stored, positions = self.find(rows, columns)
        if not self.n_entries:
            return self.values.new_full(is_stored.shape, torch.nan)
        return self.values.take(positions).masked_fill_(~is_stored, torch.nan)

    def find(self, rows: Tensor, columns: Tensor) -> tuple[Tensor, Tensor]:
        """Return whether each cell has an entry, and that entry's position, which is arbitrary if not.

        `rows` and `columns` are broadcast together, and a cell with a negative index has no entry. The
        search is binary, so the matrix's columns must ascend within each row.
        """
        wanted_keys = torch.add(columns, rows.long(), alpha=self.n_columns)
        if not self.n_entries:
            return torch.zeros_like(wanted_keys, dtype=torch.bool), torch.zeros_like(wanted_keys)
        keys = torch.add(self.columns, self.entry_rows(), alpha=self.n_columns)
        positions = torch.searchsorted(keys, wanted_keys).clamp_(max=self.n_entries - 1)
        is_stored = (keys.take(positions) == wanted_keys) & (rows >= 0) & (columns >= 0)
        return is_stored, positions

    def where(self, kept: Tensor) -> SparseRows:
        """Return the matrix with only the entries at which the (n_entries,) mask `kept` is true."""
        offsets = offsets_of(kept)[self.offsets]
        positions = kept.nonzero()[:, 0]
        columns = take(self.columns, positions)
        values = take(self.values, positions)
        return SparseRows(offsets, columns, values, self.n_columns)

    def dense(self) -> Tensor:
        """Return every cell, with 0 in the gaps. It is meant for a few rows, as in `matrix[rows].dense()`."""
        cells = self.values.new_zeros(self.shape)
        cells[self.entry_rows(), self.columns] = self.values
        return cells

    def __matmul__(self, dense: Tensor) -> Tensor:
        """Return the (n_rows, width) product with an (n_columns, width) matrix."""
        if not dense.shape[1]:
            return dense.new_zeros(self.n_rows, 0)
        if not needs_gradient(self.values) and _PRODUCT.runs_on(dense):
            return _PRODUCT(self, dense)
        return _product(self, dense)

    def mixed_precision_product(self, dense: Tensor) -> Tensor:
        """Return `self @ dense`, reading `dense` as bfloat16 if the product is large.

        It is meant for iterative methods, whose later steps correct the rounding error.
        """
        if self.n_entries < _MIN_ENTRIES_FOR_BFLOAT16 or dense.dtype != torch.float32:
            return self @ dense
        if _PRODUCT.runs_on(dense, as_bfloat16=True):
            return _PRODUCT(self, dense, as_bfloat16=True)
        if dense.is_cpu and dense.nbytes >= _MIN_BYTES_FOR_BFLOAT16 and _CPU_HAS_FAST_BFLOAT16:
            return bag_sums(self.columns, self.offsets, dense.bfloat16(), self.values.bfloat16()).float()
        return self @ dense

    def row_sums(self, entries: Tensor | None = None) -> Tensor:
        """Sum the (n_entries,) `entries`, by default the stored values, over each row."""
        entries = self.values if entries is None else entries
        return torch.segment_reduce(entries, "sum", offsets=self.offsets, unsafe=True)

    def row_sums_of_columns(self, by_column: Tensor) -> Tensor:
        """For each row, sum the (n_columns,) `by_column` over the columns in which the row has an entry."""
        if by_column.is_cpu:  # This takes one pass over the entries instead of two.
            return bag_sums(self.columns, self.offsets, by_column[:, None])[:, 0]
        return self.row_sums(by_column.index_select(0, self.columns))

    def column_sums(self, entries: Tensor) -> Tensor:
        """Sum the (n_entries,) `entries` over each column."""
        if entries.is_cpu:
            return sums_by_index(entries, self.columns, self.n_columns)
        # On a GPU `index_add_` adds in no fixed order, so its results would vary from run to run.
        order, segments = self.cached("by column", self._sort_by_column)
        return segments.sums(entries.index_select(0, order))

    def _sort_by_column(self) -> tuple[Tensor, Segments]:
        """Return the order that sorts the entries by column, and each column's segment of that order."""
        positions = self.numbered().transposed()
        return positions.values, Segments.of(positions.offsets)

    def sampled_product(self, left: Tensor, right: Tensor) -> Tensor:
        """Return `left @ right.T` at the stored entries only, (n_entries,). Do not rely on its gradient.

        `left` is (n_rows, width) and `right` is (n_columns, width).
        """
        is_empty = not self.n_entries or not left.shape[1]
        if is_empty or _PAIR_DOTS.runs_on(left):
            return pair_dots(left, self.entry_rows(), right, self.columns)
        # The work is counted in SIMD multiplications, each of which covers `LANES` columns.
        n_vector_products = self.n_entries * max(1, left.shape[1] // compiled.LANES)
        if compiled.is_worthwhile(n_vector_products, left, right):
            dots = left.new_empty(self.n_entries)
            left = compiled.padded(left)  # Zero columns round the width up to whole SIMD vectors.
            right = compiled.padded(right)
            # The first `offsets` divides the rows among the threads, and the second goes to the kernel.
            compiled.over_rows(
                "gather.sampled_products", self.offsets, self.offsets, self.columns, left, right, dots
            )
            return dots
        zeros = left.new_zeros(self.n_entries)
        pattern = torch.sparse_csr_tensor(
            self.offsets, self.columns, zeros, self.shape, check_invariants=False
        )
        left = left.detach().contiguous()
        right = right.detach().contiguous()
        return torch.sparse.sampled_addmm(pattern, left, right.T).values()


def offsets_of(degrees: Tensor) -> Tensor:
    """Turn the (n_rows,) numbers of entries into (n_rows + 1,) int32 CSR offsets."""
    return pad(degrees.cumsum(0), (1, 0)).int()


def side_by_side(matrices: list[SparseRows]) -> SparseRows:
    """Concatenate the columns of matrices that have the same number of rows."""
    starts = [0, *accumulate(matrix.n_columns for matrix in matrices)]
    rows = torch.cat([matrix.entry_rows() for matrix in matrices])
    columns = torch.cat([matrix.columns + start for matrix, start in zip(matrices, starts, strict=False)])
    values = torch.cat([matrix.values for matrix in matrices])
    return SparseRows.from_pairs(rows, columns, values, shape=(matrices[0].n_rows, starts[-1]))


def bag_sums(indices: Tensor, offsets: Tensor, table: Tensor, weights: Tensor | None = None) -> Tensor:
    """For each bag `indices[offsets[b]:offsets[b + 1]]`, return the weighted sum of those rows of `table`."""
    return embedding_bag(
        indices, table.contiguous(), offsets, mode="sum", per_sample_weights=weights, include_last_offset=True
    )


def _product(matrix: SparseRows, dense: Tensor, as_bfloat16: bool = False) -> Tensor:
    if as_bfloat16:
        dense = dense.bfloat16().float()
    return bag_sums(matrix.columns, matrix.offsets, dense, matrix.values)


def pair_dots(left: Tensor, left_rows: Tensor, right: Tensor, right_rows: Tensor) -> Tensor:
    """Return the dot product of `left[left_rows[n]]` and `right[right_rows[n]]` for each n, (n_pairs,)."""
    if not needs_gradient(right) and _PAIR_DOTS.runs_on(left):
        return _PAIR_DOTS(left, left_rows, right, right_rows)
    return _pair_dots(left, left_rows, right, right_rows)


def _pair_dots(left: Tensor, left_rows: Tensor, right: Tensor, right_rows: Tensor) -> Tensor:
    by_tile = [
        torch.linalg.vecdot(left.index_select(0, left_rows[tile]), right.index_select(0, right_rows[tile]))
        for tile in tiles(left_rows.shape[0], _BYTES_PER_GATHERED_VALUE * left.shape[1], left.device)
    ]
    return torch.cat(by_tile)


def ragged_example(n_rows: int, width: int, generator: torch.Generator) -> tuple[SparseRows, Tensor]:
    """Make a matrix and an (n_columns, width) table, on which a kernel is compared with its PyTorch form."""
    degrees = torch.randint(60, (n_rows,), generator=generator)
    degrees[0] = 0
    degrees[-1] = 2100  # This is more entries than any kernel takes in one chunk.
    n_entries = int(degrees.sum())
    n_columns = max(1100, n_rows // 4)  # A caller that needs a square matrix asks for 1100 rows.
    columns = torch.randint(n_columns, (n_entries,), generator=generator, dtype=torch.int32)
    values = torch.randn(n_entries, generator=generator)
    table = torch.randn(n_columns, width, generator=generator)
    return SparseRows(offsets_of(degrees), columns, values, n_columns), table


def _pair_dots_example(n_rows: int, width: int, generator: torch.Generator) -> tuple[Tensor, ...]:
    left, right = torch.randn(2, n_rows, width, generator=generator)
    left_rows, right_rows = torch.randint(n_rows, (2, 50 * n_rows), generator=generator)
    return left, left_rows, right, right_rows


_PRODUCT = Kernel("sparse product", "gather.row_sums", _product, ragged_example)
_PAIR_DOTS = Kernel("dot products of pairs", "gather.pair_dots", _pair_dots, _pair_dots_example)
