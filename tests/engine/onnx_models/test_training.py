"""What is trained in an inference graph, on which loss, and with how many rows."""

import numpy as np
import onnx
import pytest

import firmstep
from engine.onnx_models.building import (
    ROWS,
    assert_fine_tunes,
    assert_predicts_like,
    labels,
    normal,
    run,
    write,
)

X, Y = normal(ROWS, 4), labels(3)
PORTS = "(float[N, 4] x) => (float[N, 3] y)"


@pytest.fixture
def mixed(tmp_path):
    """Weights among statistics, scales, masks and an epsilon."""
    nodes = """{
        scaled = Mul(x, input_scale)  centred = Add(scaled, input_offset)
        flipped = Transpose(body_w)  product = MatMul(centred, flipped)  a = Add(body_b, product)
        masked = Add(a, mask)
        b = BatchNormalization(masked, head_gain, head_bias, head_mean, head_variance)
        squares = Mul(b, b)  power = ReduceMean<axes = [1]>(squares)  safe = Add(power, epsilon)
        size = Sqrt(safe)  unit = Div(b, size)  gained = Mul(unit, gain)  c = Add(gained, shift)
        d = Gemm(c, head_w, head_b)  e = Mul(d, output_scale)  y = Add(e, output_offset)
    }"""
    vectors = "input_scale input_offset body_b mask head_gain head_bias head_mean gain shift"
    tensors = dict.fromkeys(vectors.split(), (4,)) | {"body_w": (4, 4), "head_w": (4, 3)}
    tensors |= dict.fromkeys(["head_b", "output_scale", "output_offset"], (3,))
    tensors |= {"head_variance": np.float32([1, 2, 3, 4]), "epsilon": np.float32([1e-3])}
    return write(tmp_path, PORTS + nodes, **tensors)


@pytest.mark.parametrize(
    ("options", "trained"),
    [
        ({}, "body_b body_w gain head_b head_bias head_gain head_w shift"),
        ({"train": ["head*"]}, "head_b head_bias head_gain head_w"),
        ({"train": "head_w"}, "head_w"),
        ({"freeze": ["head*", "mask"]}, "body_b body_w gain shift"),
        ({"train": ["body*", "output_*"], "freeze": "*_b"}, "body_w output_offset output_scale"),
    ],
)
def test_only_weights_are_trained_unless_a_pattern_says(mixed, options, trained, tmp_path):
    assert_fine_tunes(mixed, (X, Y), tmp_path, loss="cross_entropy", **options)
    before, after = (
        onnx.load(path).graph.initializer for path in (mixed, tmp_path / "trained.onnx")
    )
    assert sorted(a.name for a, b in zip(before, after, strict=True) if a != b) == trained.split()


def test_the_plan_lists_what_is_trained(mixed):
    plan = firmstep.compile(mixed, (X, Y), loss="cross_entropy", train="body*").plan
    assert "\nTrained\n  body_b  4\n  body_w  4 x 4\n" in str(plan)


def test_tensors_that_were_merged_for_being_equal_train_apart(tmp_path):
    nodes = """{ a = Gemm(x, w, zeros)  b = BatchNormalization(a, ones, zeros, zeros, ones)
                 y = Gemm(b, v, zeros) }"""
    fresh = {"ones": np.ones(3, np.float32), "zeros": np.zeros(3, np.float32)}
    path = write(tmp_path, PORTS + nodes, w=(4, 3), v=(3, 3), **fresh)
    session = assert_fine_tunes(path, (X, Y), tmp_path, loss="cross_entropy")
    assert sorted(session.module.parameters) == ["ones", "v", "w", "zeros", "zeros#2", "zeros#4"]


def test_a_weight_that_is_used_twice_stays_one(tmp_path):
    nodes = "{ a = Gemm(x, w)  b = Gemm<transB = 1>(a, w)  c = Tanh(b)  y = Gemm(c, w) }"
    path = write(tmp_path, PORTS + nodes, w=(4, 3))
    assert [*assert_fine_tunes(path, (X, Y), tmp_path, loss="cross_entropy").module.parameters] == [
        "w"
    ]


# ---- Losses ----


def loss_and_gradient(folder, ending, loss, targets, scale=1):
    tensors = {"w": normal(4, 3) * np.float32(scale), "half": np.float32(0.5), "one": np.float32(1)}
    path = write(folder, f"{PORTS} {{ z = MatMul(x, w) {ending} }}", **tensors)
    session = firmstep.compile(path, (X, targets), loss=loss).session()
    assert_predicts_like(session, path, X)
    value, gradients = session.module.forward_backward(X, targets)
    return value, gradients["w"], X.astype(float) @ tensors["w"]


@pytest.mark.parametrize(
    ("ending", "scale"),
    [
        ("y = Identity(z)", 1),
        ("y = Softmax(z)", 100),  # probabilities round to 0, and the loss must stay exact
        ("y = LogSoftmax(z)", 100),
        ("p = Softmax(z) q = Flatten(p) y = Cast<to = 1>(q)", 100),
        ('p = Softmax(z) y = ai.onnx.ml.Normalizer<norm = "L1">(p)', 100),
        ("p = Softmax(z) q = Softmax(z) sum = Add(p, q) y = Mul(sum, half)", 1),
        ("e = Exp(z) axis = Constant<value_ints = [1]>() s = ReduceSum(e, axis) y = Div(e, s)", 1),
    ],
)
@pytest.mark.parametrize("targets", [Y, np.eye(3)[Y]], ids=["labels", "probabilities"])
def test_a_final_softmax_is_applied_once(ending, scale, targets, tmp_path):
    loss, gradient, z = loss_and_gradient(tmp_path, ending, "cross_entropy", targets, scale)
    logs = z - np.logaddexp.reduce(z, 1, keepdims=True)
    assert loss == pytest.approx(-logs[range(ROWS), Y].mean(), 1e-5)
    np.testing.assert_allclose(gradient, X.T @ (np.exp(logs) - np.eye(3)[Y]) / ROWS, 0, 1e-5)


@pytest.mark.parametrize(
    ("ending", "scale"),
    [
        ("y = Identity(z)", 1),
        ("y = Sigmoid(z)", 100),
        ("n = Neg(z) p = Sigmoid(n) y = Sub(one, p)", 100),
        ("p = Sigmoid(z) q = Mul(p, one) y = Clip(q, , one)", 1),
        ("n = Neg(z) e = Exp(n) d = Add(e, one) y = Reciprocal(d)", 100),
    ],
)
def test_a_final_sigmoid_is_applied_once(ending, scale, tmp_path):
    targets = np.eye(3)[Y]
    loss, gradient, z = loss_and_gradient(tmp_path, ending, "binary_cross_entropy", targets, scale)
    assert loss == pytest.approx((np.logaddexp(0, z) - targets * z).mean(), 1e-5)
    probabilities = np.exp(-np.logaddexp(0, -z))
    np.testing.assert_allclose(gradient, X.T @ (probabilities - targets) / z.size, 0, 1e-5)


def test_a_padded_softmax_is_not_taken_for_probabilities(tmp_path):
    text = PORTS + "{ z = MatMul(x, w)  p = Softmax(z)  y = Pad(p, pads, five) }"
    path = write(tmp_path, text, w=(4, 2), pads=np.array([0, 0, 0, 1]), five=np.float32(5))
    session, y = firmstep.compile(path, (X, Y), loss="cross_entropy").session(), run(path, X)
    expected = np.logaddexp.reduce(y, 1) - y[range(ROWS), Y]
    assert session.module.evaluate(X, Y) == pytest.approx(expected.mean())


def test_an_einsum_of_three_operands(tmp_path):
    text = PORTS + '{ y = Einsum<equation = "bi,ij,kj->bk">(x, w, v) }'
    path = write(tmp_path, text, w=(4, 2), v=(3, 2))
    assert_fine_tunes(path, (X, Y), tmp_path, loss="cross_entropy", train="*")


@pytest.mark.parametrize(("name", "power"), [("mse", 2), ("l1", 1)])
def test_a_distance_is_that_of_the_models_own_output(name, power, tmp_path):
    loss, _, z = loss_and_gradient(tmp_path, "y = Sigmoid(z)", name, normal(ROWS, 3))
    assert loss == pytest.approx((abs(1 / (1 + np.exp(-z)) - normal(ROWS, 3)) ** power).mean())


@pytest.mark.parametrize("rows", ["N", 1])
def test_a_model_may_have_its_own_loss(rows, tmp_path):
    text = f"""(float[{rows}, 4] x, int64[{rows}] labels) => (float loss, float[{rows}, 3] y)
        {{ y = MatMul(x, w)  loss = SoftmaxCrossEntropyLoss(y, labels) }}"""
    session = firmstep.compile(write(tmp_path, text, w=(4, 3)), {"labels": Y, "x": X}).session()
    z = X @ session.module.parameters["w"]
    np.testing.assert_allclose(session.predict(X), z, 0, 1e-6)
    expected = np.logaddexp.reduce(z, 1) - z[range(ROWS), Y]
    assert session.train_step(Y[:4], X[:4]) == pytest.approx(expected[:4].mean())


# ---- Rows ----


def test_a_model_for_one_row_never_mixes_rows(tmp_path):
    """Its mean, softmax and Reshapes all take in the first axis, and its token has one row."""
    text = """(float[1, 4] x) => (float[1, 3] y) {
        joined = Concat<axis = 0>(token, x)  mean = ReduceMean(joined)  a = Sub(joined, mean)
        b = Softmax<axis = 0>(a)  flat = Reshape(b, one_row)  y = MatMul(flat, w) }"""
    path = write(tmp_path, text, token=(1, 4), w=(8, 3), one_row=np.array([1, -1]))
    assert_fine_tunes(path, (X, Y), tmp_path, loss="cross_entropy", train=["*", "token"])


def test_a_model_for_six_rows_needs_an_example_of_six_and_then_takes_fewer(tmp_path):
    text = "(float[6, 2, 2] x) => (float[6, 3] y) { flat = Reshape(x, six)  y = MatMul(flat, w) }"
    path, x = write(tmp_path, text, w=(4, 3), six=np.array([6, -1])), X.reshape(6, 2, 2)
    assert_fine_tunes(path, (x, Y), tmp_path, loss="cross_entropy")
    with pytest.raises(firmstep.InvalidArgument, match="'x' was exported for 6 rows, but the"):
        firmstep.compile(path, (x[:3], Y[:3]), loss="cross_entropy")


def test_arithmetic_and_branches_on_shapes_are_folded(tmp_path):
    nodes = """{
        shape = Shape(x)  rows = Gather(shape, first)  width = Gather(shape, second)
        halved = Div(width, two)  split = Concat<axis = 0>(rows, two, halved)  a = Reshape(x, split)
        wide = Greater(width, two)
        b = If(wide) <then_branch = yes () => (float[] t) { t = Transpose<perm = [0, 2, 1]>(a) },
                      else_branch = no () => (float[] e) { e = Det(a) }>
        ones = ConstantOfShape<value = float[1] {1}>(split)  c = Add(b, ones)
        flat = Reshape(c, shape)  y = MatMul(flat, w) }"""
    numbers = {"first": np.array([0]), "second": np.array([1]), "two": np.array([2])}
    path = write(tmp_path, PORTS + nodes, w=(4, 3), **numbers)
    assert_fine_tunes(path, (X, Y), tmp_path, loss="cross_entropy")


def test_a_squeeze_of_every_short_axis_still_takes_one_row(tmp_path):
    text = "(float[N, 4] x) => (float[N] y) { z = MatMul(x, w)  y = Squeeze(z) }"
    path = write(tmp_path, text, w=(4, 1))
    session = firmstep.compile(path, (X, Y), loss="mse").session()
    np.testing.assert_allclose(session.predict(X[:1]), run(path, X)[:1], 1e-6)


def test_scikit_learns_other_preprocessing(tmp_path):
    nodes = """{
        picked = ai.onnx.ml.ArrayFeatureExtractor(x, columns)
        flags = ai.onnx.ml.Binarizer<threshold = 0.2>(picked)
        hot = ai.onnx.ml.OneHotEncoder<cats_int64s = [1, 0], zeros = 0>(flags)  a = Flatten(hot)
        b = ai.onnx.ml.Normalizer<norm = "MAX">(x)  c = ai.onnx.ml.Normalizer<norm = "L2">(x)
        all = Concat<axis = 1>(a, b, c)  y = MatMul(all, w) }"""
    path = write(tmp_path, PORTS + nodes, w=(12, 3), columns=np.array([3, 1]))
    assert_fine_tunes(path, (X, Y), tmp_path, loss="cross_entropy")


def test_whole_numbers_keep_their_own_arithmetic(tmp_path):
    nodes = """{ a = Mul(x, ten)  b = CastLike(a, three)  c = Div(b, three)  d = Mod(b, three)
                 e = Add(c, d)  f = CastLike(e, x)  y = MatMul(f, w) }"""
    path = write(tmp_path, PORTS + nodes, w=(4, 3), ten=np.float32(10), three=np.array(3))
    assert_fine_tunes(path, (X, Y), tmp_path, loss="cross_entropy")


def test_softmax_before_opset_13_takes_in_all_later_axes(tmp_path):
    text = "(float[N, 2, 4] x) => (float[N, 2, 3] y) { z = MatMul(x, w)  y = Softmax(z) }"
    batch = normal(ROWS, 2, 4), normal(ROWS, 2, 3)
    assert_fine_tunes(write(tmp_path, text, 11, w=(4, 3)), batch, tmp_path, loss="mse")
