"""A Triton kernel for each row's Bayesian regression: gather, Gram matrix, factorization, solve and sample.

One warp takes a row. It keeps the upper triangle of the Gram matrix in registers, as a tuple of 16 x 16 tiles
in which tile (i, j) is at j (j + 1) / 2 + i. A vector is likewise a tuple of N parts of 16 values, so the
padded width is 16 N. The Cholesky factorization goes by tiles, and tensor cores do all but the diagonal ones.

A single warp on a popular item would keep the GPU waiting. So the entries after a row's first `CHUNK` are
summed by an earlier launch, with one warp for each chunk. Only those partial sums pass through memory.
There are no atomic operations, so results repeat exactly.

Tuples need Triton 3.3. Their annotations are quoted so that Triton 3.2 can still import and interpret this.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.nn.functional import pad

from recmodels.ops.kernels import LAUNCH_OPTIONS, TILE
from recmodels.ops.sparse import SparseRows, offsets_of

CHUNK = 2048  # This is empirical. Smaller chunks balance the load better, and store more partial sums.
SIDE = tl.constexpr(TILE)  # A kernel can read a global only if it is a constexpr.


@triton.jit
def _add_product(left: tl.tensor, right: tl.tensor, addend: tl.tensor) -> tl.tensor:
    """Return `left @ right + addend`, for (16, 16) tiles."""
    # Plain TF32 keeps three digits, which is too few to factorize the result.
    return tl.dot(left, right, addend, input_precision="tf32x3")


@triton.jit
def _normal_equations(
    columns: tl.tensor,
    values: tl.tensor,
    features: tl.tensor,
    start: tl.tensor,
    stop: tl.tensor,
    N: tl.constexpr,
) -> "tl.tuple":
    """Return the tiles of sum x x^T and the parts of sum value * x, over the entries start:stop.

    x is an entry's row of the (n_columns, 16 N) `features`.
    """
    lanes = tl.arange(0, SIDE)
    gram = ()
    rhs = ()
    for j in tl.static_range(N):
        rhs += (tl.zeros((SIDE,), tl.float32),)
        for _ in tl.static_range(j + 1):
            gram += (tl.zeros((SIDE, SIDE), tl.float32),)
    while start < stop:
        entries = start + lanes[:, None]
        is_entry = entries < stop
        cells = features + tl.load(columns + entries, is_entry, 0).to(tl.int64) * (N * SIDE) + lanes[None, :]
        targets = tl.load(values + entries, is_entry, 0.0)
        gathered = ()
        new_gram = ()
        new_rhs = ()
        for j in tl.static_range(N):
            gathered += (tl.load(cells + j * SIDE, is_entry, 0.0),)
            new_rhs += (rhs[j] + tl.sum(gathered[j] * targets, axis=0),)
            for i in tl.static_range(j + 1):
                new_gram += (_add_product(tl.trans(gathered[i]), gathered[j], gram[j * (j + 1) // 2 + i]),)
        gram = new_gram
        rhs = new_rhs
        start += SIDE
    return gram, rhs


@triton.jit
def _inverse_cholesky(matrix: tl.tensor) -> "tl.tuple":
    """Return L^-1, where L L^T is the (16, 16) `matrix`, and the log-determinant of `matrix`.

    This is Gaussian elimination of [matrix | I], in which the right half takes the columns that the left one
    frees. `matrix` comes from I plus a Gram matrix, so a pivot below 1 is rounding error, and is raised to 1.
    """
    rows = tl.arange(0, SIDE)[:, None]
    columns = tl.arange(0, SIDE)[None, :]
    for k in range(SIDE - 1):
        # Triton cannot index a tile, so a row or a column is read as a masked sum.
        row = tl.sum(tl.where(rows == k, matrix, 0.0), axis=0, keep_dims=True)
        column = tl.sum(tl.where(columns == k, matrix, 0.0), axis=1, keep_dims=True)
        factors = column / tl.maximum(tl.sum(tl.where(columns == k, row, 0.0)), 1.0)
        matrix = tl.where(rows > k, tl.where(columns == k, -factors, matrix - factors * row), matrix)
    pivots = tl.maximum(tl.sum(tl.where(rows == columns, matrix, 0.0), axis=1, keep_dims=True), 1.0)
    unit_lower = tl.where(rows > columns, matrix, (rows == columns).to(tl.float32))
    return unit_lower / tl.sqrt(pivots), tl.sum(tl.log(pivots))


@triton.jit(do_not_specialize_on_alignment=["columns", "values"])
def partial_sums_kernel(
    starts: tl.tensor,
    stops: tl.tensor,
    columns: tl.tensor,
    values: tl.tensor,
    features: tl.tensor,
    partial_sums: tl.tensor,
    N: tl.constexpr,
) -> None:
    """Store the normal equations of each chunk c, which has the entries starts[c]:stops[c].

    `partial_sums` is (n_chunks, N_TILES + 1, 16, 16). It gets the Gram matrix's tiles, and then one tile
    whose first N rows are the right-hand side.
    """
    chunk = tl.program_id(0).to(tl.int64)
    lanes = tl.arange(0, SIDE)
    N_TILES: tl.constexpr = N * (N + 1) // 2
    gram, rhs = _normal_equations(
        columns, values, features, tl.load(starts + chunk), tl.load(stops + chunk), N
    )
    partial_sums += chunk * (N_TILES + 1) * SIDE * SIDE + lanes
    for index in tl.static_range(N_TILES):
        tl.store(partial_sums[None, :] + (index * SIDE + lanes[:, None]) * SIDE, gram[index])
    for j in tl.static_range(N):
        tl.store(partial_sums + (N_TILES * SIDE + j) * SIDE, rhs[j])


@triton.jit(do_not_specialize_on_alignment=["offsets", "columns", "values", "confidences"])
def posteriors_kernel(
    offsets: tl.tensor,
    columns: tl.tensor,
    values: tl.tensor,
    features: tl.tensor,
    chunk_offsets: tl.tensor,
    partial_sums: tl.tensor,
    confidences: tl.tensor,
    means: tl.tensor,
    noise: tl.tensor,
    log_determinants: tl.tensor,
    JITTER: tl.constexpr,
    CHUNK: tl.constexpr,
    N: tl.constexpr,
) -> None:
    """Regress row r of a CSR matrix on the (n_columns, 16 N) `features`, under the prior Normal(means[r], I).

    `means` and the standard normal `noise` are (n_rows, 16 N). They are overwritten by the posterior mean,
    and by a sample's deviation from it. `confidences` has the precision of each row's values, and
    `log_determinants` gets that of its posterior precision. Both are (n_rows,). For stability, the diagonal
    of the posterior precision is multiplied by 1 + `JITTER`.
    """
    row = tl.program_id(0)
    lanes = tl.arange(0, SIDE)
    N_TILES: tl.constexpr = N * (N + 1) // 2
    start = tl.load(offsets + row)
    confidence = tl.load(confidences + row)
    gram, sums = _normal_equations(
        columns, values, features, start, start + tl.minimum(tl.load(offsets + row + 1) - start, CHUNK), N
    )
    # The row's later chunks were summed by `partial_sums_kernel`.
    chunk = tl.load(chunk_offsets + row).to(tl.int64)
    end_chunk = tl.load(chunk_offsets + row + 1)
    while chunk < end_chunk:
        stored = partial_sums + chunk * (N_TILES + 1) * SIDE * SIDE + lanes
        new_gram = ()
        new_sums = ()
        for index in tl.static_range(N_TILES):
            new_gram += (gram[index] + tl.load(stored[None, :] + (index * SIDE + lanes[:, None]) * SIDE),)
        for j in tl.static_range(N):
            new_sums += (sums[j] + tl.load(stored + (N_TILES * SIDE + j) * SIDE),)
        gram = new_gram
        sums = new_sums
        chunk += 1

    # The precision, I + confidence * gram, is factorized as U^T U. `upper` gets U's tiles, except that a
    # diagonal one is stored as its inverse transpose. `half_solved` gets U^-T times the right-hand side.
    row_cells = row.to(tl.int64) * (N * SIDE) + lanes
    upper = ()
    half_solved = ()
    log_determinant = 0.0
    for j in tl.static_range(N):
        rhs = tl.load(means + row_cells + j * SIDE) + confidence * sums[j]
        for i in tl.static_range(j + 1):
            tile = confidence * gram[j * (j + 1) // 2 + i]
            if i == j:
                tile = tl.where(lanes[:, None] == lanes[None, :], (tile + 1) * (1 + JITTER), tile)
            for k in tl.static_range(i):
                tile = _add_product(-tl.trans(upper[i * (i + 1) // 2 + k]), upper[j * (j + 1) // 2 + k], tile)
            if i == j:
                tile, tile_log_determinant = _inverse_cholesky(tile)
                half_solved += (tl.sum(tile * rhs[None, :], axis=1),)
                log_determinant += tile_log_determinant
            else:
                tile = _add_product(upper[i * (i + 1) // 2 + i], tile, tl.zeros((SIDE, SIDE), tl.float32))
                rhs -= tl.sum(tile * half_solved[i][:, None], axis=0)
            upper += (tile,)
    tl.store(log_determinants + row, log_determinant)
    _solve_upper(upper, half_solved, means + row_cells, N)
    noise_parts = ()
    for j in tl.static_range(N):
        noise_parts += (tl.load(noise + row_cells + j * SIDE),)
    _solve_upper(upper, noise_parts, noise + row_cells, N)


@triton.jit
def _solve_upper(upper: "tl.tuple", rhs: "tl.tuple", output: tl.tensor, N: tl.constexpr) -> None:
    """Store U^-1 rhs, by back substitution. `output` holds the (16,) addresses of its first part."""
    solved = ()  # The parts are in reverse order here.
    for i in tl.static_range(N - 1, -1, -1):
        part = rhs[i]
        for j in tl.static_range(i + 1, N):
            part -= tl.sum(upper[j * (j + 1) // 2 + i] * solved[N - 1 - j][None, :], axis=1)
        solved += (tl.sum(upper[i * (i + 1) // 2 + i] * part[:, None], axis=0),)
        tl.store(output + i * SIDE, solved[N - 1 - i])


def posteriors(
    targets: SparseRows,
    features: Tensor,
    confidence: Tensor,
    prior_means: Tensor,
    noise: Tensor,
    jitter: float,
) -> tuple[Tensor, ...]:
    """Launch both kernels. Return the (n_rows, width) means and deviations, and the log-determinants."""
    width = features.shape[1]
    n_parts = triton.cdiv(width, TILE)
    n_tiles = n_parts * (n_parts + 1) // 2
    padding = 0, -width % TILE
    features = pad(features, padding).contiguous()
    means = pad(prior_means, padding).contiguous()
    deviations = pad(noise, padding).contiguous()
    offsets, columns, values = (part.contiguous() for part in targets.parts())
    chunk_offsets, starts, stops = targets.cached(("chunks", CHUNK), lambda: _later_chunks(targets))
    partial_sums = features.new_empty(len(starts), n_tiles + 1, TILE, TILE)
    log_determinants = features.new_empty(len(means))
    with torch.cuda.device_of(features):
        partial_sums_kernel[(len(starts),)](
            starts, stops, columns, values, features, partial_sums, N=n_parts, num_warps=1, **LAUNCH_OPTIONS
        )
        posteriors_kernel[(len(means),)](
            offsets, columns, values, features, chunk_offsets, partial_sums, confidence.contiguous(),
            means, deviations, log_determinants,
            JITTER=jitter, CHUNK=CHUNK, N=n_parts, num_warps=1, **LAUNCH_OPTIONS,
        )  # fmt: skip
    return means[:, :width], deviations[:, :width], log_determinants


def _later_chunks(rows: SparseRows) -> tuple[Tensor, Tensor, Tensor]:
    """List the chunks after each row's first.

    Returns:
        The (n_rows + 1,) offsets of each row's chunks, and the (n_chunks,) entries where they start and stop.
    """
    n_later_chunks = (rows.degrees() - 1).clamp_(min=0) // CHUNK
    chunk_offsets = offsets_of(n_later_chunks)
    chunk_rows = torch.repeat_interleave(n_later_chunks)
    chunk_indices = torch.arange(len(chunk_rows), dtype=torch.int32, device=rows.device)
    index_in_row = chunk_indices - chunk_offsets[chunk_rows] + 1
    starts = rows.offsets[chunk_rows] + index_in_row * CHUNK
    lengths = (rows.offsets[chunk_rows + 1] - starts).clamp_(max=CHUNK)
    return chunk_offsets, starts, starts + lengths
