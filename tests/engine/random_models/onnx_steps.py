"""Random steps of ONNX nodes, each beside torch code that means the same. None mixes rows."""

import math

import torch
from onnx import TensorProto, helper, numpy_helper, parser

from engine.random_models.chains import INDICES, Step

ACTIVATIONS = {
    "Relu": "x.relu()",
    "Tanh": "x.tanh()",
    "Sigmoid": "x.sigmoid()",
    "Erf": "x.erf()",
    "Sin": "x.sin()",
    "Atan": "x.atan()",
    "Abs": "x.abs()",
    "Neg": "-x",
    "Identity": "x",
    "Dropout": "x",
    "Softplus": "F.softplus(x)",
    "Softsign": "F.softsign(x)",
    "Selu": "F.selu(x)",
    "Mish": "F.mish(x)",
    "Gelu": "F.gelu(x)",
    "HardSwish": "F.hardswish(x)",
    "Elu<alpha = 0.7>": "F.elu(x, 0.7)",
    "LeakyRelu<alpha = 0.2>": "F.leaky_relu(x, 0.2)",
    "HardSigmoid<alpha = 0.4>": "(x * 0.4 + 0.5).clamp(0, 1)",
}
PAIRS = {
    "z = Add(x, y)": "x + y",
    "z = Sub(y, x)": "y - x",
    "t = Cos(y); z = Mul(x, t)": "x * y.cos()",
    "t = Sigmoid(y); e = Exp(t); z = Div(x, e)": "x / y.sigmoid().exp()",
    "t = Cos(y); z = Max(x, t)": "x.maximum(y.cos())",
    "z = Mean(x, y, x)": "(x + y + x) / 3",
    "t = Cos(y); less = Less(x, t); z = Where(less, x, y)": "torch.where(x < y.cos(), x, y)",
}
REDUCTIONS = {
    "ReduceSum": "x.sum",
    "ReduceMean": "x.mean",
    "ReduceMax": "x.amax",
    "ReduceMin": "x.amin",
    "ReduceLogSumExp": "x.logsumexp",
    "ReduceL1": "x.abs().sum",
    "ReduceSumSquare": "x.square().sum",
}


def step(nodes, code, **parts):
    return Step(code, nodes, **parts)


def from_either_end(d, axis):
    return axis - d.x.ndim * d.flip()


def activation(d):
    if d.flip(0.1):
        return step("z = Clip(x, low, high)", "x.clamp(-0.7, 0.9)", low=-0.7, high=0.9)
    kind, code = d.choice([*ACTIVATIONS.items()])
    return step(f"z = {kind}(x)", code)


def pair(d):
    axis = from_either_end(d, d.axis())
    joined = f"z = Concat<axis = {axis}>(x, y)", f"torch.cat([x, y], {axis})"
    return step(*d.choice([*PAIRS.items(), joined, joined]), earlier=d.partner())


def scale(d):
    w, b = (d.weight(*d.broadcast_shape()) for _ in range(2))
    if d.flip(0.2):
        return step("z = PRelu(x, w)", "torch.where(x > 0, x, x * w)", w=w)
    return step("t = Mul(x, w); z = Add(b, t)", "x * w + b", w=w, b=b)


def reshape(d):
    first = d.divisor(d.x[0].numel())
    second = d.divisor(d.x[0].numel() // first)
    sizes = [first, second, d.x[0].numel() // first // second]
    sizes = sizes if d.flip() else [first, sizes[1] * sizes[2]]
    code = f"x.reshape(-1, *{sizes})"
    if d.flip():
        return step("z = Reshape(x, shape)", code, shape=[d.choice([0, -1]), *sizes])
    nodes = "rows = Shape<end = 1>(x); shape = Concat<axis = 0>(rows, sizes); z = Reshape(x, shape)"
    return step(nodes, code, sizes=sizes)


def view(d):
    axis, order = d.axis(), [0, *d.sample(range(1, d.x.ndim), d.x.ndim - 1)]
    size, either = d.x.shape[axis], from_either_end(d, axis)
    start, end, stride = (
        d.randrange(-size, size),
        d.randint(-99, 99),
        d.choice([1, 1, 2, 3, -1, -2]),
    )
    taken = [*range(size)[start:end:stride]]
    cut = dict(starts=[start], ends=[end], axes=[either], steps=[stride])
    split = f"a, b = Split<axis = {either}, num_outputs = 2>(x); t = Sigmoid(b); z = Mul(a, t)"
    wider = [n if n > 1 else d.randint(1, 3) for n in d.x.shape[1:]]
    choices = [
        step(f"z = Transpose<perm = {order}>(x)", f"x.permute({order})"),
        step("z = Flatten(x)", "x.flatten(1)"),
        step("z = Unsqueeze(x, axes)", f"x.unsqueeze({axis})", axes=[axis]),
        step("z = Slice(x, starts, ends, axes, steps)", f"x[{':, ' * axis}{taken}]", **cut),
        step(split, f"(t := x.chunk(2, {axis}))[0] * t[1].sigmoid()"),
        step("z = Expand(x, shape)", f"x.expand(-1, *{wider})", shape=wider),
    ]
    if size == 1:
        choices.append(step("z = Squeeze(x, axes)", f"x.squeeze({axis})", axes=[either]))
    return d.choice(choices)


def copy(d):
    repeats = [1, *(d.randint(1, 2) for _ in d.x.shape[1:])]
    mode, torch_mode = d.choice([("reflect",) * 2, ("edge", "replicate"), ("wrap", "circular")])
    before, after = d.per_length(0, 2), d.per_length(0, 2)
    cut = [n - 1 for n in after]
    choices = [
        step("z = Tile(x, repeats)", f"x.repeat({repeats})", repeats=repeats),
        step(
            f'z = Pad<mode = "{mode}">(x, pads)',
            f"F.pad(x, {_margins(before, after)}, '{torch_mode}')",
            pads=[0, 0, *before, 0, 0, *after],
        ),
        step(
            "z = Pad(x, pads, fill)",
            f"F.pad(x, {_margins(before, cut)}, value=0.5)",
            pads=[0, 0, *before, 0, 0, *cut],
            fill=0.5,
        ),
    ]
    if d.x.ndim > 2:
        choices.append(step("z = Trilu<upper = 0>(x, k)", "x.tril(1)", k=1))
    if d.x.ndim == 4:
        shuffle = 'z = DepthToSpace<blocksize = 2, mode = "CRD">(x)'
        choices.append(step(shuffle, "F.pixel_shuffle(x, 2)"))
    return d.choice(choices)


def _margins(before, after):
    """In the order that F.pad takes them."""
    return [n for pair in zip(before[::-1], after[::-1], strict=True) for n in pair]


def lookup(d):
    axis = d.axis()
    size = d.x.shape[axis]
    picks = [d.randrange(-size, size) for _ in range(d.randint(1, 4))]
    picks = d.choice([picks, picks[0], [picks, picks[::-1]]])
    choices = [
        step(f"z = Gather<axis = {axis}>(x, picks)", f"x[{':, ' * axis}picks]", picks=picks),
        step(
            "t = Gather(w, i); s = ReduceMean<keepdims = 0>(t, axes); z = Add(x, s)",
            "x + w[i].mean(1)",
            w=d.weight(INDICES, *d.x.shape[1:]),
            axes=[1],
        ),
        step(
            "t = Flatten(x); j = Mod(i, size); z = GatherElements<axis = 1>(t, j)",
            "x.flatten(1).gather(1, i % size)",
            size=d.x[0].numel(),
        ),
    ]
    return d.choice(choices)


def reduction(d):
    axis, axes, keep = d.axis(), [from_either_end(d, axis) for axis in d.axes()], d.flip()
    kind, method = d.choice([*REDUCTIONS.items()])
    reduced = f"t = {kind}<keepdims = {int(keep)}>(x, axes); z = Sin(t)"
    choices = [
        *[step(reduced, f"{method}({axes}, {keep}).sin()", axes=axes)] * 3,
        step(f"z = Softmax<axis = {axis}>(x)", f"x.softmax({axis})"),
        step(f"z = LogSoftmax<axis = {axis}>(x)", f"x.log_softmax({axis})"),
        step("t = CumSum(x, axis); z = Sin(t)", f"x.cumsum({axis}).sin()", axis=axis),
    ]
    return d.choice(choices)


def product(d):
    inputs, outputs = d.x.shape[-1], d.size()
    w, b = d.weight(inputs, outputs, inputs=inputs), d.weight(outputs)
    tied = "t = MatMul(x, w); u = Tanh(t); v = Transpose(w); z = MatMul(u, v)"
    choices = [
        step("t = MatMul(x, w); z = Add(t, b)", "x @ w + b", w=w, b=b),
        step('z = Einsum<equation = "b...i,io->bo...">(x, w)', "(x @ w).movedim(-1, 1)", w=w),
    ]
    if w.numel() > 1:
        choices.append(step(tied, "(x @ w).tanh() @ w.T", w=w))
    if d.x.ndim == 2:
        gemm = "v = Transpose(w); z = Gemm<alpha = 0.5, beta = 2.0, transB = 1>(x, v, b)"
        choices.append(step(gemm, "x @ w / 2 + 2 * b", w=w, b=b))
        choices.append(step("z = Gemm(x, w, b)", "x @ w + b", w=w, b=b))
    else:
        order = [*range(d.x.ndim - 2), d.x.ndim - 1, d.x.ndim - 2]
        scores = f"q = Tanh(x); k = Transpose<perm = {order}>(q); s = MatMul(q, k); p = Softmax(s)"
        code = "((q := x.tanh()) @ q.mT).softmax(-1) @ x"
        choices.append(step(f"{scores}; z = MatMul(p, x)", code))
    return d.choice(choices)


def recurrence(d):
    """torch's layer is given the weights of ONNX's, with the gates in its own order."""
    if d.x.ndim != 3 or d.x.shape[1] > 8:
        return product(d)
    kind, gates = d.choice([("RNN", [0]), ("GRU", [1, 0, 2]), ("LSTM", [0, 2, 3, 1])])
    inputs, width, sides = d.x.shape[2], d.size(), d.randint(1, 2)
    rows = [gate * width + n for gate in gates for n in range(width)]
    w, r = (d.weight(sides, len(rows), n, inputs=2 * n) for n in (inputs, width))
    options = f'hidden_size = {width}, direction = "{["forward", "bidirectional"][sides - 1]}"'
    options += ", linear_before_reset = 1" * (kind == "GRU")
    nodes = f"""t = Transpose<perm = [1, 0, 2]>(x); h = {kind}<{options}>(t, w, r, b);
        u = Transpose<perm = [2, 0, 1, 3]>(h); z = Reshape(u, shape)"""
    weights = f"[p[rows] for s in range({sides}) for p in (w[s], r[s], *b[s].chunk(2))]"
    zeros = f"x.new_zeros({sides}, len(x), {width})"
    function, first = ("lstm", f"[{zeros}] * 2") if kind == "LSTM" else (kind.lower(), zeros)
    function = function.replace("rnn", "rnn_tanh")
    code = f"torch.{function}(x, {first}, {weights}, True, 1, 0, False, {sides == 2}, True)[0]"
    return step(
        nodes, code, w=w, r=r, b=d.weight(sides, 2 * len(rows)), rows=rows, shape=[0, 0, -1]
    )


def norm(d):
    axis, channels = d.axis(), d.x.shape[1]
    groups, affine = d.divisor(channels), dict(w=d.weight(channels), b=d.weight(channels))
    choices = [
        step(
            f"z = LayerNormalization<axis = {axis}, epsilon = 0.1>(x, w, b)",
            "F.layer_norm(x, w.shape, w, b, 0.1)",
            w=d.weight(*d.x.shape[axis:]),
            b=d.weight(*d.x.shape[axis:]),
        ),
        step(
            "z = BatchNormalization(x, w, b, mean, variance)",
            "F.batch_norm(x, mean, variance, w, b)",
            mean=torch.randn(channels),
            variance=torch.rand(channels) + 0.5,
            **affine,
        ),
    ]
    if d.x.shape[2:].numel() > 1:
        instance = "z = InstanceNormalization<epsilon = 0.1>(x, w, b)"
        group = f"z = GroupNormalization<num_groups = {groups}, epsilon = 0.1>(x, w, b)"
        choices.append(step(instance, f"F.group_norm(x, {channels}, w, b, 0.1)", **affine))
        choices.append(step(group, f"F.group_norm(x, {groups}, w, b, 0.1)", **affine))
    return d.choice(choices)


def convolution(d):
    if d.x.ndim == 2:
        return reshape(d)
    channels, sizes, rank = d.x.shape[1], d.per_length(1, 4), d.x.ndim - 2
    strides, dilations = (d.per_length(1, d.randint(1, 3)) for _ in range(2))
    groups = d.choice([1, channels, d.divisor(channels)])
    outputs = groups * (d.size() if groups == 1 else d.choice([1, 1, 2, 3, 17]))
    before, after, bias = d.per_length(0, 2), d.per_length(0, 2), ", b" * d.flip()
    options = f"strides = {strides}, dilations = {dilations}, group = {groups}"
    options += f", pads = {before + after}"
    arguments = f"w, {'b' if bias else None}, {strides}, dilation={dilations}, groups={groups}"
    inputs = channels // groups * math.prod(sizes)
    if d.flip(0.7):
        nodes = f"z = Conv<{options}>(x, w{bias})"
        code = f"F.conv{rank}d(F.pad(x, {_margins(before, after)}), {arguments})"
        w = d.weight(outputs, channels // groups, *sizes, inputs=inputs)
    else:
        extra = [d.randrange(stride) for stride in strides]
        nodes = f"z = ConvTranspose<{options}, output_padding = {extra}>(x, w{bias})"
        whole = f"F.conv_transpose{rank}d(x, {arguments}, output_padding={extra})"
        code = f"F.pad({whole}, {[-n for n in _margins(before, after)]})"
        w = d.weight(channels, outputs // groups, *sizes, inputs=inputs)
    return step(nodes, code, w=w, b=d.weight(outputs))


def pooling(d):
    if d.x.ndim == 2:
        return reshape(d)
    rank, sizes, strides = d.x.ndim - 2, d.per_length(1, 4), d.per_length(1, 3)
    padding, dilations = [d.randint(0, n // 2) for n in sizes], d.per_length(1, 2)
    ceil, include, counts = d.flip(), d.flip(), d.per_length(1, 9)
    options = f"kernel_shape = {sizes}, strides = {strides}, pads = {padding * 2}"
    options += f", ceil_mode = {int(ceil)}"
    window, linear = f"x, {sizes}, {strides}, {padding}", ["", "bi", "tri"][rank - 1] + "linear"
    choices = [
        step(
            f"z = MaxPool<{options}, dilations = {dilations}>(x)",
            f"F.max_pool{rank}d({window}, {dilations}, {ceil})",
        ),
        step(
            f"z = AveragePool<{options}, count_include_pad = {int(include)}>(x)",
            f"F.avg_pool{rank}d({window}, {ceil}, {include})",
        ),
        step("z = GlobalAveragePool(x)", f"F.adaptive_avg_pool{rank}d(x, 1)"),
        step(
            "z = Resize(x, , scales)",
            "F.interpolate(x, scale_factor=2)",
            scales=[1.0, 1.0, *[2.0] * rank],
        ),
        step(
            f'z = Resize<mode = "linear", axes = {[*range(2, d.x.ndim)]}>(x, , , sizes)',
            f"F.interpolate(x, {counts}, mode='{linear}')",
            sizes=counts,
        ),
    ]
    return d.choice([*choices, *choices[:2]])


KINDS = [activation, pair, scale, reshape, view, copy, lookup, reduction, product, recurrence]
KINDS += [norm, convolution, pooling, activation, pair, view, product, convolution]


def to_onnx(chain, shape, rows):
    """Weights keep their names in torch. `rows` is the size of the batch, or a name for it."""
    tensors = chain.state_dict(keep_vars=True)
    names = {id(tensor): name for name, tensor in reversed(tensors.items())}
    nodes = []
    for number, source in enumerate(chain.steps):
        known = {"x": f"x{number}", "y": f"x{source.earlier}", "z": f"x{number + 1}", "i": "i"}
        known |= {name: names[id(getattr(source, name))] for name in source.names} | {"": ""}
        for node in map(parser.parse_node, source.onnx.split(";")):
            for side in (node.input, node.output):
                side[:] = [known.get(name, f"{name}.{number}") for name in side]
            nodes.append(node)
    inputs = [
        helper.make_tensor_value_info("x0", TensorProto.FLOAT, [rows, *shape]),
        helper.make_tensor_value_info("i", TensorProto.INT64, [rows, INDICES]),
    ]
    output = helper.make_tensor_value_info(f"x{len(chain.steps)}", TensorProto.FLOAT, None)
    stored = [numpy_helper.from_array(tensors[n].detach().numpy(), n) for n in names.values()]
    graph = helper.make_graph(nodes, "chain", inputs, [output], stored)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 21)], ir_version=10)
