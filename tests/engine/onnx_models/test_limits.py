"""Small files that ask for far too much. Each is refused under a cap on memory and on CPU time."""

import resource

import numpy as np
import onnx
import onnx.reference  # which the children then need not load
import pytest

import firmstep
from engine.onnx_models.building import make_model, normal, write
from firmstep._compiler import limits
from firmstep._compiler.from_onnx import translate
from firmstep._formats import onnx_file
from support.interrupts import in_child

HUGE, MEMORY = 1 << 34, 512 << 20
START = "(float[N, 4] x) => (float[N, 3] y) { z = MatMul(x, w) "
END = " most = ReduceMax(u) y = Add(z, most) }"
TENSORS = {
    "w": (4, 3),
    "kernel": (1, 1, 1),
    "W": (1, 12, 3),
    "R": (1, 12, 3),
    "scales": np.array([1, 1, 1e9], np.float32),
    **{
        name: np.array(value)
        for name, value in {
            **{"first": 0, "step": 1, "last": HUGE, "zero": [0], "one": [1], "two": [2]},
            **{"empty": [0, HUGE], "wide": [HUGE, 6, 3], "times": [1, HUGE], "large": [1 << 22]},
            **{"pads": [0, 0, 0, HUGE], "sequence": [1 << 20, 6, 3]},
            **{"column": [1 << 20, 1], "row": [1, 1 << 20]},
        }.items()
    },
}


def assert_refused(path, message):
    def attempt():
        with open("/proc/self/statm") as sizes:
            used = int(sizes.read().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, (used + MEMORY,) * 2)
        resource.setrlimit(resource.RLIMIT_CPU, (30, 30))
        with pytest.raises(firmstep.Error, match=message):
            firmstep.compile(path, (normal(6, 4), normal(6, 3)), loss="mse", train=["w"])

    assert in_child(attempt) == 0


def chain(operator, length):
    steps = (f"u{i + 1} = {operator.format(f'u{i}')}" for i in range(length))
    return f"{' '.join(steps)} u = Identity(u{length})"


CONSTANT, TENSOR, TABLE = "a constant of over", "which is too large", "positions along an axis"
WINDOW = f"<kernel_shape = [{HUGE}], pads = [{HUGE // 2}, {HUGE // 2}]>"


@pytest.mark.parametrize(
    ("nodes", "message"),
    [
        ("u = ConstantOfShape(wide)", CONSTANT),
        ("u = Range(first, last, step)", CONSTANT),
        ("u = Tile(kernel, wide)", CONSTANT),
        ("c = ConstantOfShape(empty) u = ReduceSum(c, zero)", CONSTANT),
        ("a = ConstantOfShape(column) b = ConstantOfShape(row) u = MatMul(a, b)", TENSOR),
        ("u = Expand(z, wide)", TENSOR),
        ("u = Tile(z, times)", TENSOR),
        ("u = Pad(z, pads)", TENSOR),
        ("u0 = Relu(z) " + chain("Concat<axis = 1>({0}, {0})", 50), TENSOR),
        (f"v = Unsqueeze(z, two) u = MaxPool{WINDOW}(v)", TENSOR),
        (f"v = Unsqueeze(z, one) u = Conv<pads = [0, {HUGE}]>(v, kernel)", TENSOR),
        (f"v = Unsqueeze(z, two) u = AveragePool{WINDOW}(v)", TENSOR),
        ('u = Pad<mode = "reflect">(z, pads)', TABLE),
        ("v = Unsqueeze(z, two) u = Resize(v, , scales)", TABLE),
        ("v = Unsqueeze(z, one) u = ConvTranspose<strides = [500000000]>(v, kernel)", "a stride"),
    ],
    ids=lambda text: text.replace("Unsqueeze", "")[:60],
)
def test_an_operator_that_makes_too_much(tmp_path, nodes, message):
    assert_refused(write(tmp_path, START + nodes + END, 18, **TENSORS), message)


def test_a_sequence_that_is_too_long_to_unroll(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "MOST_NODES", 5000)  # to keep the test quick, here and below
    nodes = "v = Expand(z, sequence) u = LSTM<hidden_size = 3>(v, W, R)"
    assert_refused(write(tmp_path, START + nodes + END, 18, **TENSORS), "over 5,000 operations")


def test_constants_that_are_too_much_together(tmp_path, monkeypatch):
    monkeypatch.setattr(translate, "MOST_FOLDED_BYTES", 20 << 20)
    many = " ".join(f"c{i} = ConstantOfShape(large)" for i in range(100))
    nodes = f"{many} u = Sum({', '.join(f'c{i}' for i in range(100))})"
    path = write(tmp_path, START + nodes + END, 18, **TENSORS)
    assert_refused(path, "over 2 GiB of constants")


def function(name, body):
    return (
        f' <domain: "custom", opset_import: ["" : 18, "custom" : 1]> {name} (a) => (b) {{ {body} }}'
    )


def nested_calls(depth, body, innermost="b = Tanh(a)"):
    outer = (function(f"f{i + 1}", body.format(f"custom.f{i}")) for i in range(depth))
    return f"{START} y = custom.f{depth}(z) }}" + function("f0", innermost) + "".join(outer)


TWICE = "t = {0}(a) b = {0}(t)"
LARGE_CONSTANT = f"b = Constant<value_floats = [{', '.join(['1.0'] * 10000)}]>()"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (nested_calls(40, TWICE), "over 262,144 nodes"),
        (nested_calls(17, TWICE, LARGE_CONSTANT), "so often that they take over 2 GiB"),
        (nested_calls(0, "", "b = custom.f0(a)"), "functions that call themselves"),
        (nested_calls(2000, "b = {0}(a)"), "nested too deeply"),
    ],
    ids=["nodes", "bytes", "cycle", "depth"],
)
def test_functions_that_grow_without_end(tmp_path, text, message):
    assert_refused(write(tmp_path, text, 18, w=(4, 3)), message)


def test_a_chain_of_too_many_nodes(tmp_path):
    model = make_model(START + "y = Relu(z) }", w=(4, 3))
    chained = onnx.ModelProto(graph=onnx.GraphProto(node=model.graph.node[-1:]))
    (path := tmp_path / "model.onnx").write_bytes(
        model.SerializeToString() + chained.SerializeToString() * (1 << 18)
    )
    assert_refused(path, "over 262,144 nodes")


def test_a_chain_deeper_than_pythons_stack_compiles(tmp_path):
    text = f"{START} u0 = Neg(z) {chain('Transpose({0})', 1200)} y = Neg(u) }}"
    model = make_model(text, w=(4, 3))
    onnx.save(model, path := tmp_path / "model.onnx")
    session = firmstep.compile(path, (x := normal(6, 4), normal(6, 3)), loss="mse").session()
    expected = x @ onnx.numpy_helper.to_array(model.graph.initializer[0])
    np.testing.assert_allclose(session.predict(x), expected, 1e-5, 1e-6)


def test_a_chain_that_doubles_its_paths_at_each_step_compiles(tmp_path):
    text = f"{START} u0 = Sigmoid(z) {chain('Mul({0}, {0})', 40)} y = Identity(u) }}"
    path = write(tmp_path, text, w=(4, 3))

    def attempt():
        resource.setrlimit(resource.RLIMIT_CPU, (30, 30))
        firmstep.compile(path, (normal(6, 4), normal(6, 3)), loss="mse")

    assert in_child(attempt) == 0


def test_a_chain_of_views_that_is_too_deep(tmp_path):
    text = f"{START} u0 = Neg(z) {chain('Transpose({0})', 1200)} y = Identity(u) }}"
    assert_refused(write(tmp_path, text, w=(4, 3)), "hundreds of reshapes or slices in a row")


def test_a_huge_shape_without_its_values(tmp_path):
    model = make_model(START + "y = Relu(z) }", w=(4, 3))
    model.graph.initializer[0].dims[0] = HUGE
    onnx.save(model, path := tmp_path / "model.onnx")
    assert_refused(path, "is damaged")


def test_one_tensor_under_thousands_of_names(tmp_path):
    names = " ".join(f"copy{i} = Identity(big)" for i in range(3000))
    path = write(tmp_path, f"{START} {names} y = Relu(z) }}", w=(4, 3), big=(1 << 18,))
    assert_refused(path, "repeats tensors such as 'big' to over 2 GiB")


def test_external_data_that_thousands_of_tensors_point_at(tmp_path, monkeypatch):
    monkeypatch.setattr(onnx_file, "_MOST_REPEATED_BYTES", 20 << 20)
    model = make_model(START + "y = Relu(z) }", w=(4, 3))
    (tmp_path / "data").write_bytes(bytes(4 << 20))
    for number in range(10000):
        tensor = model.graph.initializer.add(name=f"t{number}", data_type=1, dims=[1 << 20])
        tensor.data_location = onnx.TensorProto.EXTERNAL
        tensor.external_data.add(key="location", value="./" * (number % 9) + "data")
    (path := tmp_path / "model.onnx").write_bytes(model.SerializeToString())
    assert_refused(path, "repeats over 1 GiB")
