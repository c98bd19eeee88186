"""Random steps of torch's operators and layers. Each function takes a `Draft`."""

from torch import nn

from engine.compare import randomised
from engine.random_models.chains import INDICES, MixingStep, Step

ACTIVATIONS = """x.tanh(); x.sigmoid(); F.gelu(x); F.gelu(x, approximate='tanh'); F.silu(x);
    F.mish(x); F.softplus(x); F.elu(x); F.relu(x); F.relu(x + 0.1, True); F.leaky_relu(x, 0.2);
    F.relu6(x * 3); F.hardswish(x); F.logsigmoid(x); x.clamp(-0.7, 0.9); x.abs(); x.sin() * 2;
    x.erf(); 1 - x; x * x.detach().cos(); (x * x + 0.5).rsqrt(); (x * x + 1).log(); x.tanh() ** 3;
    (x * x + 0.5) ** 0.7; x.masked_fill(x > 0.3, -1); x / len(x); x.clone().mul_(2).add_(x);
    x.atan(); (x.tanh() * 0.9).acos()"""
PAIRS = """x + y; y + x; x * y.cos(); x / (2 + y * y); x - 0.5 * y; x.maximum(y + 0.1);
    torch.where(y > 0.1, x, y); x.lerp(y, x.sigmoid()); torch.addcmul(x, y.tanh(), x, value=0.5)"""


def one_of(d, codes):
    return d.choice(codes.split(";")).strip()


def layer(f, code="f(x)"):
    return Step(code, f=randomised(f))


def activation(d):
    return Step(one_of(d, ACTIVATIONS))


def pair(d):
    if d.flip(0.2):
        code = f"torch.cat([x, y, x[:, :1].expand_as(x)], {d.axis()})"
        return Step(code, earlier=d.partner())
    return Step(one_of(d, PAIRS), earlier=d.partner())


def scale(d):
    w, b = (d.weight(*d.broadcast_shape()) for _ in range(2))
    return Step(one_of(d, "x * w + b; (x + b) * w.tanh(); b - x / (1 + w * w)"), w=w, b=b)


def view(d):
    axis, order = d.axis(), d.sample(range(1, d.x.ndim), d.x.ndim - 1)
    size, lead = d.x.shape[axis], ":, " * axis
    start, step = d.randrange(size), d.randint(1, 3)
    codes = f"""x.permute(0, *{order}); x.transpose(1, {axis}).contiguous();
        x.flatten({d.randint(1, axis)}, {axis}); x.unflatten({axis}, ({d.divisor(size)}, -1));
        x.reshape(len(x), {d.divisor(d.x[0].numel())}, -1); x.unsqueeze({axis});
        (z := x.movedim({axis}, 0)).flatten(0, 1).cos().view_as(z).movedim(0, {axis});
        x.flatten(0, {axis - 1}).softmax(-1).reshape(x.shape);
        x[{lead}{start}::{step}]; x[{lead}:{start + 1}]; x[{lead}{start}];
        x.flip({axis}); x.unfold({axis}, {min(size, d.randint(1, 4))}, {step});
        x.unsqueeze({axis}).expand(*x.shape[:{axis}], {step}, *x.shape[{axis}:]);
        x.diagonal({step - 2}, 1, -1); (z := x.chunk({step + 1}, {axis}))[0] * z[1].sigmoid()"""
    return Step(one_of(d, codes))


def copy(d):
    axis = d.axis()
    start, step = d.randrange(d.x.shape[axis]), d.randint(1, 3)
    lengths = d.x.shape[d.axis() :][::-1]
    margins = [d.randint(-(length > 2), 2) for length in lengths for _ in range(2)]
    mode = d.choice(["reflect", "replicate", "circular"])
    part = f"(*[slice(None)] * {axis}, slice({start}, None, {step}))"
    codes = f"""x.roll({start}, {axis}); x.repeat_interleave({step}, {axis}); x.tile({step});
        torch.cat([x, x.narrow({axis}, {start}, 1).sin()], {axis});
        torch.stack([x, x.cos()], {axis}); F.pad(x, {margins}, value={d.choice([0, 0.5])});
        F.pad(x, {[abs(n) for n in margins]}, '{mode}'); assign(x, {part}, x.mean({axis}, True));
        assign(x, {part}, x[{part}].tanh()); x.unsqueeze(1).tril({step - 2});
        F.pixel_shuffle(x, 2) if x.ndim > 3 else x;
        F.channel_shuffle(x, {d.divisor(d.x.shape[1])})"""
    return Step(one_of(d, codes))


def lookup(d):
    axis = d.axis()
    size, lead = d.x.shape[axis], ":, " * axis
    picks = [d.randrange(-size, size) for _ in range(d.randint(1, 4))]
    spread = f"(i % {size}).view(len(x), *[1] * {axis - 1}, -1, *[1] * {d.x.ndim - axis - 1})"
    codes = f"""x[{lead}{picks}]; x.take_along_dim({spread}, {axis});
        x[torch.arange(len(x))[:, None], i % x.shape[1]]; x + w[i[:, 0]];
        x * F.embedding(i, w, {d.choice([None, 1])}).mean(1) if x.ndim == 2 else x - w[i].sum(1);
        x.flatten(1).scatter_add(1, i % x[0].numel(), x.flatten(1)[:, :1].sin().expand_as(i));
        assign(x, (torch.arange(len(x)), i[:, 0] % x.shape[1]), x[:, 0].cos())"""
    return Step(one_of(d, codes), w=d.weight(INDICES, *d.x.shape[1:]))


def reduction(d):
    axis, axes, keep = d.axis(), [0] * d.flip(0.3) + d.axes(), d.flip()
    codes = f"""x.sum({axis}, {keep}).sin(); x.mean({d.axes()}, {keep});
        x.cos() * x.mean({axes}, True); x + x.var({axes}, correction=0, keepdim=True);
        x - x.amax({axes}, True); x.max({axis}, {keep}).values; x.min({axis}, {keep}).values;
        x.softmax({axis}); x.log_softmax({axis}); x.logsumexp({d.axes()}, {keep});
        x.cumsum({axis}).sin(); F.normalize(x, dim={axis}, eps=0.5); x - x.mean(0);
        x.norm({d.randint(1, 3)}, {axis}, {keep}).sin(); x.cos().prod({axis}, {keep});
        x.cos().cumprod({axis}); x.sort(dim={axis}, descending={keep}, stable=True).values;
        x.topk({d.randint(1, 3)}, {axis}, {keep}).values"""
    return Step(one_of(d, codes))


def product(d):
    inputs, outputs = d.x.shape[-1], d.size()
    codes = """F.linear(x, w, b); F.linear(x, w); x @ w.T + b; (x @ w.t()).tanh() @ w;
        torch.einsum('b...i,oi->bo...', x, w); F.linear(x, w[::2], b[::2])"""
    w, b = d.weight(outputs, inputs, inputs=inputs), d.weight(outputs)
    return Step(one_of(d, codes), w=w, b=b)


def attention(d):
    if d.x.ndim == 2:
        return Step(f"x.unflatten(1, ({d.divisor(d.x.shape[1])}, -1))")
    width, attend = d.x.shape[-1], "F.scaled_dot_product_attention"
    if d.x.ndim == 3 and d.flip(0.3):
        f = nn.MultiheadAttention(width, d.divisor(width), batch_first=True)
        return layer(f, f"f(x, y, y, need_weights={d.flip()})[0]")
    codes = f"""(x @ x.mT / {width}).sin(); (x.mT @ x / x.shape[-2]).sin();
        torch.cdist(x, x.cos()).sin(); {attend}(x.tanh(), x.cos(), x, is_causal={d.flip()});
        {attend}(x.tanh(), x.cos(), x, x.mT[..., :1, :] > -0.3)"""
    return Step(one_of(d, codes))


def recurrence(d):
    if d.x.ndim != 3 or d.x.shape[1] > 8:
        return product(d)
    kind, rows_first = d.choice([nn.RNN, nn.GRU, nn.LSTM]), d.flip()
    sizes = d.x.shape[2], d.size(), d.randint(1, 2)
    f = kind(*sizes, bias=d.flip(), batch_first=rows_first, bidirectional=d.flip())
    return layer(f, "f(x)[0]" if rows_first else "f(x.transpose(0, 1))[0].transpose(0, 1)")


def norm(d):
    shape, rank = d.x.shape[1:], max(1, d.x.ndim - 2)
    eps = 0.1  # so that a norm over equal values does not blow rounding errors up
    layers = [
        nn.LayerNorm(shape[d.axis() - 1 :], eps, d.flip(0.8)),
        nn.RMSNorm(shape[-1], eps),
        getattr(nn, f"BatchNorm{rank}d")(shape[0], eps, affine=d.flip(0.8)).train(d.flip(0.7)),
    ]
    if shape[1:].numel() > 1:
        layers.append(nn.GroupNorm(d.divisor(shape[0]), shape[0], eps))
        layers.append(getattr(nn, f"InstanceNorm{rank}d")(shape[0], eps, 0.1, d.flip(), d.flip()))
    # Where a length is 1 and the strides are unusual, torch's batch norm has a wrong gradient.
    dense = "f(x.clone(memory_format=torch.contiguous_format))"
    return layer(d.choice([*layers, layers[2]]), dense if 1 in shape else "f(x)")


def convolution(d):
    if d.x.ndim == 2:
        return Step(f"x.unflatten(1, ({d.divisor(d.x.shape[1])}, -1))")
    channels, sizes, strides = d.x.shape[1], d.per_length(1, 4), d.per_length(1, d.randint(1, 3))
    groups = d.choice([1, channels, d.divisor(channels)])
    outputs = groups * (d.size() if groups == 1 else d.choice([1, 1, 2, 3, 17]))
    options = dict(dilation=d.per_length(1, d.randint(1, 3)), groups=groups, bias=d.flip())
    kind, padding = d.choice(["Conv", "Conv", "ConvTranspose"]), d.per_length(0, 2)
    if kind == "ConvTranspose":
        options["output_padding"] = [d.randrange(stride) for stride in strides]
    elif max(strides) == 1 and all(size % 2 for size in sizes) and d.flip():
        padding = "same"
    make = getattr(nn, f"{kind}{len(sizes)}d")
    return layer(make(channels, outputs, sizes, strides, padding, **options))


def pooling(d):
    if d.x.ndim == 2:
        return Step("x.unsqueeze(1)")
    rank, sizes, counts = d.x.ndim - 2, d.per_length(1, 4), d.per_length(1, 5)
    window = f"x, {sizes}, {d.per_length(1, 3)}, {[d.randint(0, n // 2) for n in sizes]}"
    patches = f"x, {sizes}, {d.per_length(1, 2)}, {d.per_length(0, 2)}, {d.per_length(1, 3)}"
    linear = ["linear", "bilinear", "trilinear"][rank - 1]
    codes = f"""F.max_pool{rank}d({window}, {d.per_length(1, 2)}, {d.flip()});
        F.max_pool{rank}d(F.relu(x), 2); F.avg_pool{rank}d({window}, {d.flip()}, {d.flip()});
        F.adaptive_avg_pool{rank}d(x, {counts}); F.adaptive_avg_pool{rank}d(x, 1);
        F.adaptive_max_pool{rank}d(x, {counts}); F.interpolate(x, scale_factor=2);
        F.interpolate(x, {counts}, mode='{linear}', align_corners={d.flip()});
        F.unfold({patches}) if x.ndim == 4 else x;
        F.fold(F.unfold({patches}).sin(), x.shape[2:], {patches[3:]}) if x.ndim == 4 else x"""
    return Step(one_of(d, codes))


def across_rows(d):
    codes = """x.softmax(0); x.cumsum(0).sin(); x.sort(dim=0, stable=True).values; x * x[0].cos();
        x - x[-1]; x.flip(0); x.roll(1, 0); x + x.max(0).values; x + x.topk(1, 0).values;
        x * x.cos().prod(0); x[i[:, 0] * 0] + x; torch.cat([x, x.cos()])[::2];
        ((z := x.flatten(1).tanh()) @ z.T / z.shape[1]).softmax(1) @ z;
        x + (torch.arange(len(x)) / 4).view(-1, *[1] * (x.ndim - 1));
        x.flatten().cumsum(0).cos().view_as(x) if x.numel() < 300 else x.cos() / x.numel() ** 0.5;
        x.transpose(0, 1).flatten(0, 1).softmax(0).unflatten(0, (-1, len(x))).transpose(0, 1)"""
    return MixingStep(one_of(d, codes))


def repetition(d):
    """An earlier step again, with the same weights."""
    return d.choice(d.steps) if d.steps else scale(d)


KINDS = [activation, pair, scale, view, copy, lookup, reduction, product, attention, recurrence]
KINDS += [across_rows, product, scale, activation]
KINDS += [norm, convolution, pooling, repetition, activation, pair, view, norm, convolution]
