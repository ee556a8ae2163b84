"""Batch norm fused with the shortcut and ReLU. The preceding convolution kernel computes the per-channel sums."""

import triton
import triton.language as tl

SUM_SHARDS = tl.constexpr(8)
"""Number of addresses over which each channel's sums are sharded, to reduce contention of the atomic additions."""


@triton.jit
def add_sums(sums, first, second, channel, C: tl.constexpr):
    shard = sums + tl.program_id(0) % SUM_SHARDS * 2 * C + channel
    tl.atomic_add(shard, tl.sum(first, 0), sem="relaxed")
    tl.atomic_add(shard + C, tl.sum(second, 0), sem="relaxed")


@triton.jit
def _load_sums(sums, C: tl.constexpr):
    shards = sums + tl.arange(0, SUM_SHARDS)[:, None] * 2 * C + tl.arange(0, C)[None, :]
    return tl.sum(tl.load(shards), 0), tl.sum(tl.load(shards + C), 0)


@triton.jit
def _compute_moments(sums, pixels, C: tl.constexpr):
    total, squares = _load_sums(sums, C)
    mean = total / pixels
    return mean, tl.maximum(squares / pixels - mean * mean, 0.0)


@triton.jit
def apply_norm(
    raw, mean, variance, channel, offsets, valid, norm, shortcut, SIZE: tl.constexpr, SHORTCUT: tl.constexpr
):
    """Normalize the tile `raw` at `offsets`, and add `shortcut`.

    A shortcut of higher resolution is subsampled, and zero-padded along the channels.
    """
    weight, bias, _, _, _, eps, _ = norm
    scale = tl.load(weight + channel) * tl.rsqrt(variance + eps)
    values = raw * scale[None, :] + (tl.load(bias + channel) - mean * scale)[None, :]
    if shortcut is not None:
        if SHORTCUT[2] != SIZE[2]:
            pixel = offsets // SIZE[2]
            shortcut_channel = offsets % SIZE[2] - SIZE[2] // 4
            image = pixel // (SIZE[0] * SIZE[1])
            row = pixel // SIZE[1] % SIZE[0]
            column = pixel % SIZE[1]
            offsets = ((image * SHORTCUT[0] + 2 * row) * SHORTCUT[1] + 2 * column) * SHORTCUT[2] + shortcut_channel
            valid = valid & (shortcut_channel >= 0) & (shortcut_channel < SHORTCUT[2])
        values += tl.load(shortcut + offsets, valid, 0.0).to(tl.float32)
    return values


@triton.jit
def store_activation(out, values, valid, RELU: tl.constexpr):
    if RELU:
        values = tl.maximum(values, 0.0, propagate_nan=tl.PropagateNan.ALL)
    tl.store(out, values, valid)


@triton.jit
def _locate_tile(pixels, C: tl.constexpr, PIXELS: tl.constexpr):
    pixel = tl.program_id(0) * PIXELS + tl.arange(0, PIXELS)[:, None]
    channel = tl.arange(0, C)
    return channel, pixel * C + channel[None, :], pixel < pixels


@triton.jit(do_not_specialize=["pixels"])
def apply_batch_norm(
    raw,
    sums,
    norm,
    shortcut,
    out,
    pixels,
    SIZE: tl.constexpr,
    SHORTCUT: tl.constexpr,
    PIXELS: tl.constexpr,
    RELU: tl.constexpr,
):
    """Normalize by the batch's statistics, add `shortcut`, apply the ReLU, and update the running statistics."""
    channel, offsets, valid = _locate_tile(pixels, SIZE[2], PIXELS)
    values = tl.load(raw + offsets, valid, 0.0).to(tl.float32)
    mean, variance = _compute_moments(sums, pixels, SIZE[2])
    values = apply_norm(values, mean, variance, channel, offsets, valid, norm, shortcut, SIZE, SHORTCUT)
    store_activation(out + offsets, values, valid, RELU)
    if tl.program_id(0) == 0:
        _, _, means, variances, batches, _, momentum = norm
        unbiased = variance * pixels / tl.maximum(pixels - 1, 1)
        tl.store(means + channel, (1 - momentum) * tl.load(means + channel) + momentum * mean)
        tl.store(variances + channel, (1 - momentum) * tl.load(variances + channel) + momentum * unbiased)
        tl.atomic_add(batches, 1, sem="relaxed")


@triton.jit
def store_relu_gradient(
    gradient, channel, offsets, valid, previous_layer, C: tl.constexpr, RELU: tl.constexpr, ADDS: tl.constexpr
):
    """Backpropagate `gradient` through the ReLU of `previous_layer`, and accumulate its sums for batch norm.

    With ADDS, the result is added to the gradient that is already stored.
    """
    activation, raw, out, sums = previous_layer
    if RELU:
        gradient = tl.where(tl.load(activation + offsets, valid, 0.0) > 0, gradient, 0.0)
    if ADDS:
        tl.store(out + offsets, gradient + tl.load(out + offsets, valid, 0.0).to(tl.float32), valid)
    else:
        tl.store(out + offsets, gradient, valid)
    add_sums(sums, gradient, gradient * tl.load(raw + offsets, valid, 0.0).to(tl.float32), channel, C)


@triton.jit(do_not_specialize=["pixels"])
def compute_pooling_gradient(
    pooled, previous_layer, pixels, SIZE: tl.constexpr, PIXELS: tl.constexpr, RELU: tl.constexpr
):
    """Backpropagate the gradient `pooled` through global average pooling and the ReLU of `previous_layer`."""
    area: tl.constexpr = SIZE[0] * SIZE[1]
    channel, offsets, valid = _locate_tile(pixels, SIZE[2], PIXELS)
    gradient = tl.load(pooled + offsets // (area * SIZE[2]) * SIZE[2] + channel[None, :], valid, 0.0) / area
    store_relu_gradient(gradient, channel, offsets, valid, previous_layer, SIZE[2], RELU, False)


@triton.jit(do_not_specialize=["pixels"])
def add_feature_map_gradient(
    feature_map, previous_layer, pixels, SIZE: tl.constexpr, PIXELS: tl.constexpr, RELU: tl.constexpr
):
    """Backpropagate the gradient `feature_map`, which a loss on the output of `previous_layer` adds."""
    channel, offsets, valid = _locate_tile(pixels, SIZE[2], PIXELS)
    gradient = tl.load(feature_map + offsets, valid, 0.0).to(tl.float32)
    store_relu_gradient(gradient, channel, offsets, valid, previous_layer, SIZE[2], RELU, True)


@triton.jit(do_not_specialize=["pixels"])
def compute_norm_gradients(
    relu_gradient,
    gradient_sums,
    raw,
    sums,
    weight,
    eps,
    out,
    weight_gradient,
    bias_gradient,
    pixels,
    C: tl.constexpr,
    PIXELS: tl.constexpr,
):
    """Compute the gradients of `raw` and of the batch norm's weight and bias."""
    channel, offsets, valid = _locate_tile(pixels, C, PIXELS)
    gradient = tl.load(relu_gradient + offsets, valid, 0.0).to(tl.float32)
    values = tl.load(raw + offsets, valid, 0.0).to(tl.float32)
    mean, variance = _compute_moments(sums, pixels, C)
    inverse_sd = tl.rsqrt(variance + eps)
    total, products = _load_sums(gradient_sums, C)
    correlation = (products - mean * total) * inverse_sd
    scale = tl.load(weight + channel) * inverse_sd
    slope = correlation * inverse_sd / pixels
    offset = mean * slope - total / pixels
    tl.store(out + offsets, scale[None, :] * (gradient - slope[None, :] * values + offset[None, :]), valid)
    if tl.program_id(0) == 0:
        tl.store(weight_gradient + channel, correlation)
        tl.store(bias_gradient + channel, total)
