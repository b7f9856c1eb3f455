"""Rotary positions as models spell them. Each takes heads [..., D] and tables whose width `TABLE_WIDTHS` gives."""

import torch


def rotate_half(x, cos, sin):
    half = x.shape[-1] // 2
    return x * cos + torch.cat((-x[..., half:], x[..., :half]), -1) * sin


def rotated_first(x, cos, sin):
    first, second = x.chunk(2, -1)
    return torch.cat((-second, first), -1) * sin + x * cos


def halves(x, cos, sin):
    first, second = x.split(x.shape[-1] // 2, -1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], -1)


def stacked_halves(x, cos, sin):
    first, second = x.unflatten(-1, (2, -1)).unbind(-2)
    return torch.stack([first * cos - second * sin, second * cos + first * sin], -2).flatten(-2)


def every_two(x, cos, sin):
    return x * cos + torch.stack((-x[..., 1::2], x[..., ::2]), -1).flatten(-2) * sin


def pairs(x, cos, sin):
    even, odd = x.float().reshape(*x.shape[:-1], -1, 2).unbind(-1)
    return torch.stack([even * cos - odd * sin, odd * cos + even * sin], -1).flatten(-2).type_as(x)


def paired_table(x, table, _):
    x, table = x.unflatten(-1, (-1, 2)), table.unflatten(-1, (-1, 2))
    even = x[..., 0] * table[..., 0] - x[..., 1] * table[..., 1]
    return torch.stack([even, x[..., 1] * table[..., 0] + x[..., 0] * table[..., 1]], -1).flatten(-2)


def partial(x, cos, sin):
    width = cos.shape[-1]
    return torch.cat([rotate_half(x[..., :width], cos, sin), x[..., width:]], -1)


def partial_pairs(x, cos, sin):
    passed, rotated = x.split([x.shape[-1] - 2 * cos.shape[-1], 2 * cos.shape[-1]], -1)
    return torch.cat([passed, pairs(rotated, cos, sin)], -1)


def written(x, cos, sin):
    width = 2 * cos.shape[-1]
    return x.slice_scatter(halves(x[..., :width], cos, sin), -1, 0, width)


def assigned(x, cos, sin):
    x, width = x.clone(), cos.shape[-1]
    x[..., :width] = rotate_half(x[..., :width], cos, sin)
    return x


def assigned_pairs(x, cos, sin):
    result, even, odd = torch.empty_like(x), x[..., ::2], x[..., 1::2]
    result[..., ::2], result[..., 1::2] = even * cos - odd * sin, odd * cos + even * sin
    return result


def rolled(x, cos, sin):
    return x * cos + x.roll(x.shape[-1] // 2, -1) * sin


def flipped(x, cos, sin):
    return x * cos + x.unflatten(-1, (-1, 2)).flip(-1).flatten(-2) * sin


def matrices(x, first, second):
    x = x.unflatten(-1, (-1, 1, 2))
    return (first.unflatten(-1, (-1, 2)) * x[..., 0] + second.unflatten(-1, (-1, 2)) * x[..., 1]).flatten(-2)


def unzipped(x, cos, sin):
    passed, rotated = x.chunk(2, -1)
    return torch.cat([passed, rotate_half(rotated.unflatten(-1, (-1, 2)).mT.flatten(-2), cos, sin)], -1)


OTHER_WIDTHS = {rolled: 1, flipped: 1, matrices: 1, unzipped: 1 / 2}
TABLE_WIDTHS = {  # as shares of the head
    rotate_half: 1,
    rotated_first: 1,
    halves: 1 / 2,
    stacked_halves: 1 / 2,
    every_two: 1,
    pairs: 1 / 2,
    paired_table: 1,
    partial: 1 / 4,
    partial_pairs: 1 / 4,
    written: 1 / 4,
}
