"""A padded 3x3 convolution and its two gradients, each as an implicit GEMM.

A row of the product is a group of GROUP horizontally adjacent pixels. Their windows overlap, so a group needs fewer
loads than separate pixels. The reduction index ("term") enumerates the group's window: 3 rows x (GROUP + 2) columns x
input channels.

SOURCE and TARGET are the (height, width, channels) of the convolution's input and output. A tile has ROWS groups, and
is reduced in chunks of TERMS terms.
"""

import triton
import triton.language as tl

from cilcore.learn.kernels.norm import add_sums, apply_norm, store_activation, store_relu_gradient


@triton.jit
def _compute_window_offsets(
    group, term, SOURCE: tl.constexpr, TARGET: tl.constexpr, GROUP: tl.constexpr, DOWN: tl.constexpr, UP: tl.constexpr
):
    """Return the source offset and bounds mask per group and term. DOWN is the stride, and UP the transposed stride."""
    pixel = group * GROUP
    window_index = term // SOURCE[2]
    row = pixel // TARGET[1] % TARGET[0] * DOWN + window_index // (GROUP + 2) - 1
    column = pixel % TARGET[1] * DOWN + window_index % (GROUP + 2) - 1
    in_bounds = (row >= 0) & (row < SOURCE[0] * UP) & (column >= 0) & (column < SOURCE[1] * UP)
    in_bounds = in_bounds & (window_index < 3 * (GROUP + 2))
    if UP == 2:
        in_bounds = in_bounds & ((row | column) & 1 == 0)
        row = row >> 1
        column = column >> 1
    image = pixel // (TARGET[0] * TARGET[1])
    return ((image * SOURCE[0] + row) * SOURCE[1] + column) * SOURCE[2] + term % SOURCE[2], in_bounds


@triton.jit
def _compute_weight_offsets(
    term, output, TERMS: tl.constexpr, OUTPUTS: tl.constexpr, GROUP: tl.constexpr, TRANSPOSED: tl.constexpr
):
    """Return the weight offset and mask per term and group output. Here TERMS and OUTPUTS are channel counts."""
    window_index = term // TERMS
    row = window_index // (GROUP + 2)
    column = window_index % (GROUP + 2) - output // OUTPUTS
    if TRANSPOSED:
        offsets = (term % TERMS * 9 + 8 - 3 * row - column) * OUTPUTS + output % OUTPUTS
    else:
        offsets = (output % OUTPUTS * 9 + 3 * row + column) * TERMS + term % TERMS
    return offsets, (row < 3) & (column >= 0) & (column < 3)


@triton.jit
def _compute_tile(
    source,
    weights,
    pixels,
    SOURCE: tl.constexpr,
    TARGET: tl.constexpr,
    STRIDE: tl.constexpr,
    TRANSPOSED: tl.constexpr,
    GROUP: tl.constexpr,
    ROWS: tl.constexpr,
    TERMS: tl.constexpr,
):
    """Return this program's output tile, each column's channel, the tile's offsets and the mask of valid rows."""
    group = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    output = tl.arange(0, GROUP * TARGET[2])
    valid = group * GROUP < pixels
    tile = tl.zeros((ROWS, GROUP * TARGET[2]), tl.float32)
    for start in range(0, 3 * (GROUP + 2) * SOURCE[2], TERMS):
        term = tl.multiple_of(start, TERMS) + tl.arange(0, TERMS)
        offsets, in_bounds = _compute_window_offsets(
            group, term[None, :], SOURCE, TARGET, GROUP, 1 if TRANSPOSED else STRIDE, STRIDE if TRANSPOSED else 1
        )
        weight_offsets, weight_mask = _compute_weight_offsets(
            term[:, None], output[None, :], SOURCE[2], TARGET[2], GROUP, TRANSPOSED
        )
        tile = tl.dot(
            tl.load(source + offsets, in_bounds & valid, 0.0), tl.load(weights + weight_offsets, weight_mask, 0.0), tile
        )
    return tile, output % TARGET[2], group * (GROUP * TARGET[2]) + output[None, :], valid


@triton.jit(do_not_specialize=["pixels"])
def convolve_with_sums(
    source,
    weights,
    out,
    sums,
    pixels,
    SOURCE: tl.constexpr,
    TARGET: tl.constexpr,
    STRIDE: tl.constexpr,
    GROUP: tl.constexpr,
    ROWS: tl.constexpr,
    TERMS: tl.constexpr,
):
    """Store the convolution's output, and accumulate its per-channel sum and sum of squares for batch norm."""
    tile, channel, offsets, valid = _compute_tile(
        source, weights, pixels, SOURCE, TARGET, STRIDE, False, GROUP, ROWS, TERMS
    )
    tl.store(out + offsets, tile, valid)
    add_sums(sums, tile, tile * tile, channel, TARGET[2])


@triton.jit(do_not_specialize=["pixels"])
def infer_layer(
    source,
    weights,
    norm,
    shortcut,
    out,
    pixels,
    SOURCE: tl.constexpr,
    TARGET: tl.constexpr,
    STRIDE: tl.constexpr,
    SHORTCUT: tl.constexpr,
    GROUP: tl.constexpr,
    ROWS: tl.constexpr,
    TERMS: tl.constexpr,
    RELU: tl.constexpr,
):
    """Apply the convolution, batch norm with running statistics, the shortcut and the ReLU."""
    tile, channel, offsets, valid = _compute_tile(
        source, weights, pixels, SOURCE, TARGET, STRIDE, False, GROUP, ROWS, TERMS
    )
    _, _, means, variances, _, _, _ = norm
    mean = tl.load(means + channel)
    variance = tl.load(variances + channel)
    tile = apply_norm(tile, mean, variance, channel, offsets, valid, norm, shortcut, TARGET, SHORTCUT)
    store_activation(out + offsets, tile, valid, RELU)


@triton.jit(do_not_specialize=["pixels"])
def compute_input_gradient(
    gradient,
    weights,
    shortcut,
    previous_layer,
    pixels,
    SOURCE: tl.constexpr,
    TARGET: tl.constexpr,
    STRIDE: tl.constexpr,
    GROUP: tl.constexpr,
    ROWS: tl.constexpr,
    TERMS: tl.constexpr,
):
    """Compute the input gradient, add the gradient `shortcut`, and backpropagate through the previous layer's ReLU."""
    tile, channel, offsets, valid = _compute_tile(
        gradient, weights, pixels, TARGET, SOURCE, STRIDE, True, GROUP, ROWS, TERMS
    )
    if shortcut is not None:
        shortcut_offsets = offsets
        shortcut_mask = valid
        if STRIDE == 2:
            pixel = offsets // SOURCE[2]
            image = pixel // (SOURCE[0] * SOURCE[1])
            row = pixel // SOURCE[1] % SOURCE[0]
            column = pixel % SOURCE[1]
            shortcut_offsets = ((image * TARGET[0] + row // 2) * TARGET[1] + column // 2) * TARGET[2]
            shortcut_offsets = shortcut_offsets + offsets % SOURCE[2] + TARGET[2] // 4
            shortcut_mask = valid & ((row | column) & 1 == 0)
        tile += tl.load(shortcut + shortcut_offsets, shortcut_mask, 0.0).to(tl.float32)
    store_relu_gradient(tile, channel, offsets, valid, previous_layer, SOURCE[2], True, False)


@triton.jit(do_not_specialize=["pixels", "steps"])
def compute_weight_gradient(
    source,
    gradient,
    out,
    steps,
    pixels,
    SOURCE: tl.constexpr,
    TARGET: tl.constexpr,
    STRIDE: tl.constexpr,
    GROUP: tl.constexpr,
    ROWS: tl.constexpr,
    TERMS: tl.constexpr,
):
    """Accumulate the weight gradient. Each program covers `steps` x ROWS groups and TERMS terms."""
    term = tl.program_id(1) * TERMS + tl.arange(0, TERMS)
    output = tl.arange(0, GROUP * TARGET[2])[None, :]
    tile = tl.zeros((TERMS, GROUP * TARGET[2]), tl.float32)
    for step in range(steps):
        group = (tl.program_id(0) * steps + step) * ROWS + tl.arange(0, ROWS)[:, None]
        valid = group * GROUP < pixels
        offsets, in_bounds = _compute_window_offsets(group, term[None, :], SOURCE, TARGET, GROUP, STRIDE, 1)
        gradients = tl.load(gradient + group * (GROUP * TARGET[2]) + output, valid, 0.0)
        tile = tl.dot(tl.trans(tl.load(source + offsets, in_bounds & valid, 0.0)), gradients, tile)
    offsets, weight_mask = _compute_weight_offsets(term[:, None], output, SOURCE[2], TARGET[2], GROUP, False)
    tl.atomic_add(out + offsets, tile, weight_mask, sem="relaxed")
