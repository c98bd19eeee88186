"""Each of torch's functions gives the value and the gradient that torch gives."""

import math

import pytest
import torch
from torch.nn import functional as F

from engine.compare import Probe, assert_trains_like_torch

SHAPE = (4, 6)
ROWS = 5


def cases(table):
    return pytest.mark.parametrize("function", table.values(), ids=table)


def check(function, x, *others, **options):
    assert_trains_like_torch(Probe(function, x.shape[1:]), (x, *others), **options)


def smooth():
    return torch.randn(ROWS, *SHAPE, generator=torch.manual_seed(0))


def on_a_grid():
    """Halves from -4 to 7, which lie on every kink and tie with each other."""
    return torch.randint(-8, 15, (ROWS, *SHAPE), generator=torch.manual_seed(0)) / 2


def positive(x):
    return x * x + 0.5


def other(x):
    return x.flip(-1)


def untied(x):
    """torch's topk may take any of several equal values."""
    return x + torch.arange(24).view(SHAPE) / 100


ELEMENTWISE = {
    "add and subtract": lambda x: torch.add(x, other(x), alpha=2).sub(x[:, :1], alpha=3) + (1 - x),
    "rsub with alpha": lambda x: torch.rsub(x, other(x), alpha=2),
    "multiply and divide": lambda x: -x * other(x) / positive(x) + 2 / positive(x),
    "rounded division": lambda x: (x.detach() // 1.5, x.div(1.5, rounding_mode="trunc")),
    "remainders": lambda x: (x % 1.5, x % -1.5, x.fmod(1.5), x * 9 % (x.abs() + 2.1)),
    "three operands": lambda x: (x.addcmul(x, x, value=2), x.addcdiv(x, positive(x), value=3)),
    "lerp": lambda x: (x.lerp(other(x), 0.3), x.lerp(other(x), x.sigmoid())),
    "whole powers": lambda x: (x**1, x**0, x**2, x**3, x**6 / 1e3, positive(x) ** -2, x.square()),
    "other powers": lambda x: [positive(x) ** p for p in (0.5, -0.5, 1.5, -0.3)],
    "powers of zero": lambda x: x.abs() ** 2.5,
    "tensor exponents": lambda x: (2**x, positive(x) ** x.sin(), x ** torch.arange(6.0).fmod(4)),
    "roots": lambda x: (positive(x).sqrt(), positive(x).rsqrt(), positive(x).reciprocal()),
    "exponentials": lambda x: (x.exp(), x.exp2(), x.expm1(), x.sinh(), x.cosh(), x.erf()),
    "logarithms": lambda x: [
        f(positive(x)) for f in (torch.log, torch.log2, torch.log10, torch.log1p)
    ],
    "logit": lambda x: ((x / 4).sigmoid().logit(), (x / 3).logit(0.1)),
    "xlogy": lambda x: torch.xlogy(x, positive(x)),
    "trigonometry": lambda x: (x.sin(), x.cos(), (x / 8).tan()),
    "inverse trigonometry": lambda x: (x.atan(), (x * 40).atan(), (x / 8).asin(), (x / 8).acos()),
    "atan2": lambda x: (x.atan2(other(x)), torch.atan2(-x, x), torch.atan2(x * 0, other(x) * 0)),
    "abs and sign": lambda x: (x.abs(), x.sign() * x, x.sgn()),
    "rounding": lambda x: (x.floor(), x.ceil(), x.trunc(), x.round() * x),
    "maximum and minimum": lambda x: (x.maximum(other(x)), torch.min(x, other(x))),
    "clamp": lambda x: (
        x.clamp(-1, 2),
        x.clamp(min=0),
        x.clamp_max(1),
        x.clamp_min(1),
        x.clip(2, 1),
    ),
    "clamp by tensors": lambda x: (x.clamp(min=other(x)), x.clamp(other(x) - 1, other(x) + 1)),
    "nan_to_num": lambda x: (
        x.masked_fill(x > 1, math.inf).masked_fill(x < 0, math.nan).nan_to_num(2, 3)
    ),
    "comparisons": lambda x: [
        x * f(x, 1) for f in (torch.eq, torch.ne, torch.lt, torch.le, torch.gt, torch.ge)
    ],
    "finiteness": lambda x: [
        x * f(x.detach().log()) for f in (torch.isnan, torch.isinf, torch.isfinite)
    ],
    "bitwise": lambda x: ((x > 0) & (x < 2), (x > 2) | (x < 0), (x > 0) ^ (x > 2), ~(x > 0)),
    "logical": lambda x: [
        f(x, other(x)) for f in (torch.logical_and, torch.logical_or, torch.logical_xor)
    ],
    "logical_not": lambda x: x.logical_not(),
    "sum of truths": lambda x: ((x > 0) + (x > 1), (x > 0) * (x > 1), (x > 0).sum(-1)),
    "where": lambda x: (torch.where(x > 0, x, other(x)), torch.where(x > 1, 2.0, x)),
    "masked_fill": lambda x: (x.masked_fill(x > 1, -3), (x > 0).masked_fill(x < -1, -5).long()),
    "casts": lambda x: (
        x.long() * x,
        x.bool() * x,
        x.abs().int().to(torch.uint8),
        x.long().type_as(x),
    ),
    "whole numbers": lambda x: (x.long() * 1000 + 7, x.long() // 3, x.long() % 3, x.long() ** 3),
    "bytes wrap around": lambda x: (
        x.long().to(torch.uint8) * 3 - 100,
        x.long().to(torch.int8) * 50,
    ),
    "relu": F.relu,
    "relu6": F.relu6,
    "leaky_relu": lambda x: F.leaky_relu(x, 0.2),
    "threshold": lambda x: F.threshold(x, 1, -2),
    "hardtanh": lambda x: F.hardtanh(x, -1, 2),
    "hardsigmoid": F.hardsigmoid,
    "hardswish": F.hardswish,
    "shrinking": lambda x: (F.hardshrink(x), F.softshrink(x, 1), F.tanhshrink(x)),
    "elu": lambda x: (F.elu(x, 0.7), F.selu(x), F.celu(x, 2), F.elu(x * 40) / 40, F.elu(x, -1)),
    "softplus": lambda x: (F.softplus(x), F.softplus(x, 2, 4), F.softplus(x * 40)),
    "logsigmoid": lambda x: (F.logsigmoid(x), F.logsigmoid(x * 40)),
    "gelu": lambda x: (F.gelu(x), F.gelu(x, approximate="tanh"), F.gelu(x * 40)),
    "silu and mish": lambda x: (F.silu(x), F.mish(x), F.silu(x * 40), F.mish(x * 40)),
    "sigmoids": lambda x: (x.sigmoid(), x.tanh(), F.softsign(x)),
    "glu": lambda x: (F.glu(x), F.glu(x, 1)),
}

REDUCTIONS = {
    "sum": lambda x: (x.sum(1), x.sum((1, -1), keepdim=True), x - x.sum(), x * x.sum(0)),
    "mean": lambda x: (x.mean(-1), x - x.mean(), x * x.mean((0, 1))),
    "amax": lambda x: (x.amax(1), x.amin((1, 2)), x * x.max(), x * x.min()),
    "max with places": lambda x: (*x.max(1), *x.min(-1, keepdim=True)),
    "argmax": lambda x: (x.argmax(1), x.argmin(-1, keepdim=True)),
    "any and all": lambda x: ((x > 2).any(1), (x > -2).all(-1), x * (x > 0).any()),
    "logsumexp": lambda x: (x.logsumexp(1), (x * 40).logsumexp((1, 2), keepdim=True)),
    "variance": lambda x: (x.var(1), x.var(-1, unbiased=False), x * x.var(), x * x.var(0)),
    "deviation": lambda x: (x.std((1, 2), correction=2, keepdim=True), (x * 0).std(-1)),
    "with the mean": lambda x: (*torch.var_mean(x, 1), *torch.std_mean(x, -1)),
    "norms": lambda x: [x.norm(p, -1) for p in (1, 2, 3, math.inf)],
    "norms of zeros": lambda x: [(x * 0).norm(p, -1) for p in (1, 2, 3)],
    "whole norms": lambda x: (x / x.norm(), torch.linalg.norm(x, dim=(1, 2))),
    "normalize": lambda x: (F.normalize(x), F.normalize(x, 1, -1)),
    "cosine_similarity": lambda x: (
        F.cosine_similarity(x, other(x)),
        F.cosine_similarity(x, x[:, :1], -1, 5),
    ),
    "pairwise_distance": lambda x: F.pairwise_distance(x, other(x) + 0.3),
    "cumsum": lambda x: (x.cumsum(1), (x > 0).cumsum(-1)),
    "long cumsum": lambda x: x.flatten(1).repeat(1, 90).cumsum(1)[:, ::70],
    "products": lambda x: (x.prod(1), x.prod(-1, True), x.cumprod(2), (x > 0).long().prod(-1)),
    "sort": lambda x: (*x.sort(stable=True), *x.sort(stable=True, dim=1, descending=True)),
    "topk": lambda x: (*(y := untied(x)).topk(2), *y.topk(3, 1, False), y.argsort(), y.sort(1)[0]),
    "topk of a mask": lambda x: untied(x).masked_fill(x < 0, -math.inf).topk(4)[0].clamp(min=-1),
    "cdist": lambda x: (
        [torch.cdist(x, x[:, 1:], p) for p in (1, 2, 3)] + [torch.cdist(x, x.mean(0) + 1)]
    ),
    "softmax": lambda x: (x.softmax(1), (x * 40).softmax(-1), F.softmin(x, 1), x.softmax(0)),
    "log_softmax": lambda x: (x.log_softmax(1), (x * 40).log_softmax(-1)),
    "matmul": lambda x: (x @ x.mT, x.bmm(x.mT), x @ x.mean((0, 1)), x[:, :, None] @ x.mT[:, None]),
    "mm and mv": lambda x: (x[:, 0].mm(x.sum(0).t()), x[:, 0].mv(x.sum((0, 1)))),
    "dot and outer": lambda x: x * (m := x.mean((0, 1))).dot(m) + m[:4].outer(m),
    "addmm": lambda x: torch.addmm(x[:, 0, :4], x[:, 1], x.mean(0).T, beta=2, alpha=3),
    "baddbmm": lambda x: torch.baddbmm(x[:, :, :1], x, x.mT, beta=0.5),
    "tensordot": lambda x: torch.tensordot(x, x.mean(0), 2),
    "einsum": lambda x: (torch.einsum("bij,bkj->bik", x, x), torch.einsum("bij,bij->b", x, x)),
    "einsum of one": lambda x: (torch.einsum("bij->bji", x), torch.einsum("...j -> ...", x)),
    "einsum of three": lambda x: torch.einsum("bij,bkj,bkl->bli", x, x, x),
    "implicit einsum": lambda x: torch.einsum("...kj,ij", x, x.mean(0)),
}

MOVEMENT = {
    "reshape": lambda x: (
        x.view(-1, 3, 8),
        x.mT.reshape(-1, 24),
        x.flatten(1),
        x.unflatten(2, (2, 3)),
    ),
    "rows joined": lambda x: x.flatten(0, 1).softmax(1).view_as(x),
    "squeeze": lambda x: x[:, :1, None].squeeze(1).unsqueeze(-1).squeeze((1, 3)),
    "permute": lambda x: (x.permute(0, 2, 1), x.transpose(-1, 1), x.movedim(0, 2).movedim(2, 0)),
    "expand": lambda x: (x[:, :1].expand(-1, 3, -1), x[:, :, :1].expand_as(x)),
    "slices": lambda x: (x[:, 1:3], x[..., ::4], x[:, -1], x[:, -3:, 1:100:2], x.narrow(2, 1, 3)),
    "split": lambda x: (
        *x.split(4, 2),
        *x.split([1, 3], 1),
        *x.chunk(3, -1),
        *x.unbind(1),
        *x.tensor_split(4, 2),
    ),
    "unfold": lambda x: (x.unfold(1, 2, 1), x.unfold(-1, 3, 2)),
    "diagonal": lambda x: [x.diagonal(offset, 1, 2) for offset in (-1, 0, 3)],
    "cat": lambda x: (
        torch.cat([x, x[:, :1] * 2, x], 1),
        torch.cat([x, x[..., :0], torch.ones_like(x)], -1),
    ),
    "stack": lambda x: (torch.stack([x, x * x], -1), torch.hstack([x, x])),
    "flip and roll": lambda x: (x.flip(1, 2), x.roll((1, -2), (1, 2)), x.roll(6, 2)),
    "repeat": lambda x: (
        x.repeat(1, 2, 3),
        x.tile(2),
        x.repeat_interleave(3, 1),
        x.mean(0).repeat(len(x), 1, 1) * x,
    ),
    "triangles": lambda x: (x.tril(), x.triu(1), x.tril(-2)),
    "constant padding": lambda x: (F.pad(x, (1, 2)), F.pad(x, (-1, 2, 3, -2), value=1.5)),
    "other padding": lambda x: [
        F.pad(x[:, None], (2, 1, 0, 3), m) for m in ("reflect", "replicate", "circular")
    ],
    "pixel shuffles": lambda x: (
        F.pixel_shuffle(x.view(-1, 4, 2, 3), 2),
        F.pixel_unshuffle(x.view(-1, 2, 2, 6), 2),
    ),
    "patches": lambda x: (F.unfold(x[:, None], (2, 3), (2, 1), 1, 2), F.unfold(x[:, None], 2)),
    "patches added": lambda x: (F.fold(x, (3, 4), 2), F.fold(x, (3, 5), 2, (2, 1), 1, 2)),
    "channel_shuffle": lambda x: F.channel_shuffle(x.mT, 2),
    "made to match": lambda x: (
        x.new_ones(len(x), 4, 1) * x + torch.full_like(x, 2) + x.new_zeros(6)
    ),
    "divided by the rows": lambda x: x / len(x) + x * x.shape[0],
    "constant indices": lambda x: (
        x[:, [3, 0, 0, -1]],
        x[:, [0, 1], [5, -2]],
        x[:, torch.tensor([[1], [2]]), [0, 3]],
    ),
    "indices apart": lambda x: x.view(-1, 2, 3, 4)[:, [1, 0], :, [3, 2]].movedim(1, 0),
    "constant mask": lambda x: x[:, torch.arange(24).view(4, 6) % 5 == 0],
}


def assign(x, where, values):
    x[where] = values
    return x


def through_views(x):
    first, second = x[:, :2], x[:, 2:]
    flat = x.view(-1, 24)
    first.mul_(second.clone())
    flat[:, ::5] += 1
    x.mT[:, 2].tanh_()
    return x, second, flat


def fill_step_by_step(x):
    result = torch.empty(len(x), 4, 6, dtype=x.dtype)
    seen_early, state = result[:, 1], 0
    for step in range(4):
        result[:, step] = state = (x[:, step] + state).tanh()
    result[:, 0, :2] = 3
    return result, seen_early


def constant_changed_after_use(x):
    offset = torch.ones(6)
    y = x + offset
    offset[2:] += 4
    return y * offset


def in_no_grad(x):
    with torch.no_grad():
        scale, row = x.abs().amax(1, keepdim=True), x[:, 0]
    return x / (scale + 1), row * x[:, 1]


def detached_view_sees_writes(x):
    seen = x.detach()
    x += 1
    return seen * x


IN_PLACE = {
    "arithmetic": lambda x: x.add_(1).mul_(x.flip(1)).div_(3).clamp_(-1, 1).sub_(2).neg_(),
    "activations": lambda x: (
        F.relu(x + 0, True),
        F.leaky_relu(x + 0, 0.1, True),
        F.silu(x + 0, True),
    ),
    "out=": lambda x: x * torch.exp(x.detach(), out=torch.empty(0, dtype=x.dtype)),
    "a view from einsum": lambda x: (torch.einsum("bij->bji", x)[:, 1].zero_(), x),
    "masked_fill_": lambda x: x.masked_fill_(x > 1, 0),
    "truths": lambda x: (
        (x > 0).__iand__(x < 2),
        (x > 1).__ior__(x < 0),
        x.detach().clone().gt_(0),
    ),
    "changes of shape": lambda x: x.unsqueeze_(1).transpose_(2, 3).mul_(2).squeeze_(1),
    "fill_, zero_ and copy_": lambda x: (
        x[:, 0].fill_(2),
        x[:, 1].zero_(),
        x[:, 2].copy_(x[:, 3, :1]),
        x,
    ),
    "a slice": lambda x: assign(x, (..., slice(1, 3)), x[..., :2].exp()),
    "a mask": lambda x: assign(x, x > 0, 0.5),
    "a mask of rows": lambda x: assign(x, x[:, :, 0] > 0, x.mean((0, 1))),
    "a list": lambda x: assign(x, (slice(None), [3, -4]), x[:, :2] * 2),
    "through views": through_views,
    "step by step": fill_step_by_step,
    "a constant changed after use": constant_changed_after_use,
    "detach": lambda x: x * x.detach() + x.data,
    "straight through": lambda x: x + (x.round() - x).detach(),
    "no_grad": in_no_grad,
    "a detached view sees writes": detached_view_sees_writes,
    "a detached copy is written": lambda x: x.clone().detach().add_(x * x) * x,
    "requires_grad is as in eager": lambda x: x * x.requires_grad + x * x.detach().requires_grad,
}


def rows(x):
    return torch.arange(len(x))


# `i` is (rows, 3), from 0 to 3, with repeats.
LOOKUPS = {
    "gather": lambda x, i: (x.gather(1, i[:, None].expand(-1, 2, -1)), x[:, 0].gather(-1, i)),
    "take_along_dim": lambda x, i: x.take_along_dim(i[:, :, None], 1),
    "index_select": lambda x, i: x.mean(0).index_select(0, i[:, 0]),
    "a table": lambda x, i: (x.mean(0)[i], x.mean(0)[i - 4], x.mean(0)[i, i.flip(1) - 6]),
    "one from each row": lambda x, i: (
        x[rows(x), i[:, 0]],
        x[rows(x)[:, None], i - 2],
        x[rows(x), :, i[:, 1]],
    ),
    "embedding": lambda x, i: (F.embedding(i, x.mean(0)), F.embedding(i, x.mean(0), padding_idx=2)),
    "one_hot": lambda x, i: F.one_hot(i, 6) * x[:, :3],
    "scatter of a number": lambda x, i: x[:, 0].scatter(1, i, 2.5),
    "scatter": lambda x, i: x.scatter(1, i[:, :1, None], x[:, :1, :1] * 3),
    "scatter_add": lambda x, i: x[:, 0].scatter_add(1, i, x[:, 1, :3]),
    "index_add": lambda x, i: x * x.mean(0).index_add(0, i[:, 0], x[:, 1], alpha=2),
    "index_put": lambda x, i: x * x.mean(0).index_put([i[:, 0] - 4], x[:, 1], accumulate=True),
    "no indices": lambda x, i: (x[:, 0].scatter_add(1, i[:, :0], x[:, 1, :0]), assign(x, [], 1.0)),
    "one into each row": lambda x, i: assign(x + 0, (rows(x), i[:, 0] - 4), x[:, 1] * 3),
    "several indices apart": lambda x, i: assign(x + 0, (rows(x), slice(None), i[:, 1]), 2.0),
    "a table of places": lambda x, i: x.index_put([rows(x)[:, None], i], x[:, :3], accumulate=True),
}


@cases(ELEMENTWISE | REDUCTIONS | MOVEMENT | IN_PLACE)
def test_function(function):
    check(function, smooth())


@cases(ELEMENTWISE | REDUCTIONS)
def test_kinks_and_ties(function):
    check(function, on_a_grid())


@cases(LOOKUPS)
def test_lookup(function):
    check(function, smooth(), torch.randint(4, (ROWS, 3)))


ACROSS_ROWS = {
    "a row": lambda x: x * x[0],
    "the batch rolled": lambda x: x.roll(7) * x.flip(0),
    "rows sorted": lambda x: x.sort(0).values + x.topk(2, 0).values.sum(0),
    "the product of all": lambda x: x * (1 + x / 50).prod(),
    "similarities": lambda x: x[:, 0] @ x[:, 1].T,
    "batches joined": lambda x: torch.cat([x, x * x]).softmax(0).square(),
    "the largest of all": lambda x: x * x.argmax() + x.max(0).values,
}


@cases(ACROSS_ROWS)
def test_function_that_may_need_the_whole_batch(function):
    check(function, smooth(), any_rows=False)
