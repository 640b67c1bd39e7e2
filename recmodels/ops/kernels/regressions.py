"""Each row's Bayesian regression in one kernel: gather, Gram matrix, factorization, solve and draw.

One warp takes a row. It keeps the upper triangle of the Gram matrix in registers, as a tuple of 16 x 16 tiles
in which (i, j) is at j (j + 1) / 2 + i. The Cholesky factorization goes by tiles, so tensor cores do all of
it but the diagonal ones.

A warp would keep the GPU waiting on a popular item. So entries past a row's first `CHUNK` are summed by an
earlier launch, a chunk to a warp. Only those sums pass through memory. There are no atomics.

Tuples need Triton 3.3. Their annotations are quoted so that Triton 3.2 can still import and interpret this.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.nn.functional import pad

from recmodels.ops.kernels import OPTIONS, TILE
from recmodels.ops.sparse import SparseRows, offsets_of

CHUNK = 2048
SIDE = tl.constexpr(TILE)


@triton.jit
def _dot(left: tl.tensor, right: tl.tensor, start: tl.tensor) -> tl.tensor:
    # Plain TF32 keeps three digits, too few to factorize the result.
    return tl.dot(left, right, start, input_precision="tf32x3")


@triton.jit
def _sums(
    columns: tl.tensor,
    values: tl.tensor,
    table: tl.tensor,
    first: tl.tensor,
    stop: tl.tensor,
    N: tl.constexpr,
) -> "tl.tuple":
    """The tiles of sum x x^T, and the N parts of sum value * x."""
    lanes, gram, rhs = tl.arange(0, SIDE), (), ()
    for j in tl.static_range(N):
        rhs += (tl.zeros((SIDE,), tl.float32),)
        for _ in tl.static_range(j + 1):
            gram += (tl.zeros((SIDE, SIDE), tl.float32),)
    while first < stop:
        entries = first + lanes[:, None]
        inside = entries < stop
        cells = table + tl.load(columns + entries, inside, 0).to(tl.int64) * (N * SIDE) + lanes[None, :]
        targets, parts, more_gram, more_rhs = tl.load(values + entries, inside, 0.0), (), (), ()
        for j in tl.static_range(N):
            parts += (tl.load(cells + j * SIDE, inside, 0.0),)
            more_rhs += (rhs[j] + tl.sum(parts[j] * targets, axis=0),)
            for i in tl.static_range(j + 1):
                more_gram += (_dot(tl.trans(parts[i]), parts[j], gram[j * (j + 1) // 2 + i]),)
        gram, rhs = more_gram, more_rhs
        first += SIDE
    return gram, rhs


@triton.jit
def _inverse_root(matrix: tl.tensor) -> "tl.tuple":
    """L^-1, where L L^T is `matrix`, and its log-determinant.

    Gaussian elimination of [matrix | I], in which the right half takes the columns that the left one frees.
    The precision is I plus a Gram matrix, so a pivot below 1 is rounding error, and is raised to 1.
    """
    rows, columns = tl.arange(0, SIDE)[:, None], tl.arange(0, SIDE)[None, :]
    for k in range(SIDE - 1):
        row = tl.sum(tl.where(rows == k, matrix, 0.0), axis=0, keep_dims=True)
        column = tl.sum(tl.where(columns == k, matrix, 0.0), axis=1, keep_dims=True)
        factors = column / tl.maximum(tl.sum(tl.where(columns == k, row, 0.0)), 1.0)
        matrix = tl.where(rows > k, tl.where(columns == k, -factors, matrix - factors * row), matrix)
    pivots = tl.maximum(tl.sum(tl.where(rows == columns, matrix, 0.0), axis=1, keep_dims=True), 1.0)
    unit = tl.where(rows > columns, matrix, (rows == columns).to(tl.float32))
    return unit / tl.sqrt(pivots), tl.sum(tl.log(pivots))


@triton.jit(do_not_specialize_on_alignment=["columns", "values"])
def carries_kernel(
    starts: tl.tensor,
    stops: tl.tensor,
    columns: tl.tensor,
    values: tl.tensor,
    table: tl.tensor,
    carries: tl.tensor,
    N: tl.constexpr,
) -> None:
    chunk, lanes = tl.program_id(0).to(tl.int64), tl.arange(0, SIDE)
    TILES: tl.constexpr = N * (N + 1) // 2
    gram, rhs = _sums(columns, values, table, tl.load(starts + chunk), tl.load(stops + chunk), N)
    carries += chunk * (TILES + 1) * SIDE * SIDE + lanes
    for place in tl.static_range(TILES):
        tl.store(carries[None, :] + (place * SIDE + lanes[:, None]) * SIDE, gram[place])
    for j in tl.static_range(N):
        tl.store(carries + (TILES * SIDE + j) * SIDE, rhs[j])


@triton.jit(do_not_specialize_on_alignment=["offsets", "columns", "values", "confidences"])
def posteriors_kernel(
    offsets: tl.tensor,
    columns: tl.tensor,
    values: tl.tensor,
    table: tl.tensor,
    carry_offsets: tl.tensor,
    carries: tl.tensor,
    confidences: tl.tensor,
    means: tl.tensor,
    noise: tl.tensor,
    log_gains: tl.tensor,
    JITTER: tl.constexpr,
    CHUNK: tl.constexpr,
    N: tl.constexpr,
) -> None:
    """Under the prior Normal(means[r], I), replace that by the posterior mean, and `noise` by a deviation."""
    row, lanes = tl.program_id(0), tl.arange(0, SIDE)
    TILES: tl.constexpr = N * (N + 1) // 2
    start, confidence = tl.load(offsets + row), tl.load(confidences + row)
    gram, sums = _sums(
        columns, values, table, start, start + tl.minimum(tl.load(offsets + row + 1) - start, CHUNK), N
    )
    chunk, last_chunk = tl.load(carry_offsets + row).to(tl.int64), tl.load(carry_offsets + row + 1)
    while chunk < last_chunk:
        carry, more_gram, more_sums = carries + chunk * (TILES + 1) * SIDE * SIDE + lanes, (), ()
        for place in tl.static_range(TILES):
            more_gram += (gram[place] + tl.load(carry[None, :] + (place * SIDE + lanes[:, None]) * SIDE),)
        for j in tl.static_range(N):
            more_sums += (sums[j] + tl.load(carry + (TILES * SIDE + j) * SIDE),)
        gram, sums = more_gram, more_sums
        chunk += 1

    # The precision is U^T U. `upper` holds U's tiles, but the inverse transposes of the diagonal ones.
    own = row.to(tl.int64) * (N * SIDE) + lanes
    upper, halfway, log_gain = (), (), 0.0
    for j in tl.static_range(N):
        rhs = tl.load(means + own + j * SIDE) + confidence * sums[j]
        for i in tl.static_range(j + 1):
            tile = confidence * gram[j * (j + 1) // 2 + i]
            if i == j:
                tile = tl.where(lanes[:, None] == lanes[None, :], (tile + 1) * (1 + JITTER), tile)
            for k in tl.static_range(i):
                tile = _dot(-tl.trans(upper[i * (i + 1) // 2 + k]), upper[j * (j + 1) // 2 + k], tile)
            if i == j:
                tile, log_determinant = _inverse_root(tile)
                halfway += (tl.sum(tile * rhs[None, :], axis=1),)
                log_gain += log_determinant
            else:
                tile = _dot(upper[i * (i + 1) // 2 + i], tile, tl.zeros((SIDE, SIDE), tl.float32))
                rhs -= tl.sum(tile * halfway[i][:, None], axis=0)
            upper += (tile,)
    tl.store(log_gains + row, log_gain)
    _solve_upper(upper, halfway, means + own, N)
    draws = ()
    for j in tl.static_range(N):
        draws += (tl.load(noise + own + j * SIDE),)
    _solve_upper(upper, draws, noise + own, N)


@triton.jit
def _solve_upper(upper: "tl.tuple", rhs: "tl.tuple", places: tl.tensor, N: tl.constexpr) -> None:
    """Stores U^-1 rhs."""
    solved = ()  # from the last part back
    for i in tl.static_range(N - 1, -1, -1):
        part = rhs[i]
        for j in tl.static_range(i + 1, N):
            part -= tl.sum(upper[j * (j + 1) // 2 + i] * solved[N - 1 - j][None, :], axis=1)
        solved += (tl.sum(upper[i * (i + 1) // 2 + i] * part[:, None], axis=0),)
        tl.store(places + i * SIDE, solved[N - 1 - i])


def posteriors(
    targets: SparseRows,
    features: Tensor,
    confidence: Tensor,
    prior_means: Tensor,
    noise: Tensor,
    jitter: float,
) -> tuple[Tensor, ...]:
    width = features.shape[1]
    n, spare = triton.cdiv(width, TILE), (0, -width % TILE)
    table, means, deviations = (pad(part, spare).contiguous() for part in (features, prior_means, noise))
    offsets, columns, values = (part.contiguous() for part in targets.parts())
    carry_offsets, starts, stops = targets.planned(("chunks", CHUNK), lambda: _later_chunks(targets))
    carries, log_gains = (
        table.new_empty(len(starts), n * (n + 1) // 2 + 1, TILE, TILE),
        table.new_empty(len(means)),
    )
    with torch.cuda.device_of(table):
        carries_kernel[(len(starts),)](
            starts, stops, columns, values, table, carries, N=n, num_warps=1, **OPTIONS
        )
        posteriors_kernel[(len(means),)](
            offsets, columns, values, table, carry_offsets, carries, confidence.contiguous(),
            means, deviations, log_gains, JITTER=jitter, CHUNK=CHUNK, N=n, num_warps=1, **OPTIONS,
        )  # fmt: skip
    return means[:, :width], deviations[:, :width], log_gains


def _later_chunks(rows: SparseRows) -> tuple[Tensor, Tensor, Tensor]:
    """The offsets of each row's chunks after its first, and the entries at which each starts and stops."""
    counts = (rows.degrees() - 1).clamp_(min=0) // CHUNK
    offsets, owners = offsets_of(counts), torch.repeat_interleave(counts)
    numbers = torch.arange(len(owners), dtype=torch.int32, device=rows.device) - offsets[owners] + 1
    starts = rows.offsets[owners] + numbers * CHUNK
    return offsets, starts, starts + (rows.offsets[owners + 1] - starts).clamp_(max=CHUNK)
