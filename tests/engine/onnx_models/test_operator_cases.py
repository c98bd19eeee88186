"""The onnx package's own cases for each operator that we claim, compiled and run by the core."""

import re
import warnings
from collections import defaultdict

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper
from onnx.backend.test.case.node import collect_testcases

import firmstep
from firmstep._compiler.from_onnx.folding import ONLY_FOLDED
from firmstep._compiler.from_onnx.operators import OPERATORS
from firmstep.lowlevel import lib
from support.pages import ROOT

FLOAT = onnx.TensorProto.FLOAT
FED = ("float32", "int64", "int32", "bool")
#: The cases that we refuse, by their names. docs/onnx.md gives the limit behind each.
REFUSED = (
    r"batchnorm_.*training_mode|training_dropout(?!_zero_ratio$).*|dropout_default_mask.*",
    r"cumsum.*exclusive|einsum.*diagonal|gemm_high_rank_transpose|lstm_with_peepholes|maxpool_with_argmax.*",
    r"mod_.*float.*|negative_pad_(axes|reflect|wrap)|pow_types_int.*",
    r"resize_.*(cubic|tf_crop|antialias|not_larger|not_smaller|_symmetric).*",
    r"resize_downsample_scales_linear_align_corners",
)
#: This case counts what hangs over the end of a pool's input. We do not, nor does onnxruntime.
DISPUTED = "test_averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True"
#: The package has no cases for these in our types. Other tests cover them.
WITHOUT_CASES = "CastLike Imputer LinearClassifier LinearRegressor Normalizer OneHotEncoder Scaler"


def as_array(value):
    """A case in float64 is run in float32."""
    array = numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else value
    return array.astype(np.float32) if getattr(array, "dtype", "") == "float64" else array


@pytest.fixture(scope="module")
def cases():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        every = collect_testcases(None)
    found = defaultdict(list)
    for case in every:
        node, *others = case.model.graph.node
        if not others and node.op_type in OPERATORS and "_expanded" not in case.name:
            found[node.op_type].append(case)
    return found


def has_our_types(case):
    """It has tensors alone, none of them empty, in the types that a batch may have."""
    values = [as_array(value) for side in case.data_sets[0] for value in side]
    return all(
        isinstance(x, np.ndarray | np.generic) and x.dtype.name in FED and x.size for x in values
    )


def model_around(case, output):
    """A model for one row, with the case's tensors as that row, and the batch that it takes.

    A trained factor of 1 on each gives it a gradient. The case is the second row, after other data.
    """
    (node,), values = case.model.graph.node, map(as_array, case.data_sets[0][0])
    nodes, inputs, batch = [], [], []
    stored = {"one": np.float32(1), "first": np.int64(0)}
    fed = 1 if node.op_type.startswith("Conv") else OPERATORS[node.op_type].tensors
    for name, value in zip((x.name for x in case.model.graph.input), values, strict=True):
        if list(node.input).index(name) >= fed:
            stored[name] = value
            continue
        batch.append(np.stack([np.flip(value) if value.dtype.kind == "f" else value, value]))
        kind = helper.np_dtype_to_tensor_dtype(value.dtype)
        inputs.append(helper.make_tensor_value_info(f"{name} fed", kind, (1, *value.shape)))
        scaling = ("Mul", [f"{name} row", "one"]) if kind == FLOAT else ("Sum", [f"{name} row"])
        nodes.append(helper.make_node("Gather", [f"{name} fed", "first"], [f"{name} row"]))
        nodes.append(helper.make_node(*scaling, [name]))
    nodes += [
        node,
        helper.make_node("Cast", [case.model.graph.output[output].name], ["real"], to=FLOAT),
        helper.make_node("Mul", ["real", "one"], ["result"]),
    ]
    result = helper.make_tensor_value_info("result", FLOAT, None)
    tensors = [numpy_helper.from_array(np.asarray(x), name) for name, x in stored.items()]
    graph = helper.make_graph(nodes, "case", inputs, [result], tensors)
    return helper.make_model(graph, opset_imports=case.model.opset_import), batch


def outcome(case, path):
    """None if every output is right, or else why the case is refused."""
    for output, expected in enumerate(map(as_array, case.data_sets[0][1])):
        model, batch = model_around(case, output)
        onnx.save(model, path)
        targets = np.zeros((2, *expected.shape), np.float32)
        try:
            program = firmstep.compile(path, (*batch, targets), loss="l1", train=["one"])
        except firmstep.InvalidArgument as refusal:
            return str(refusal)
        used = program.image.header.routines[lib.FSTEP_PREDICTION].inputs  # a Shape uses none
        got = program.session().predict(*(x for n, x in enumerate(batch) if used >> n & 1))[1]
        assert got.shape == expected.shape[expected.shape[:1] == (1,) :], case.name
        got = got.reshape(expected.shape)
        scale = np.abs(expected[np.isfinite(expected)].astype(float)).max(initial=0)
        np.testing.assert_allclose(got, expected, case.rtol, 1e-6 * max(scale, 1), True, case.name)
    return None


@pytest.mark.parametrize("operator", sorted(OPERATORS.keys() - WITHOUT_CASES.split()))
def test_each_case_gives_its_result_or_is_known_to_be_refused(operator, cases, tmp_path):
    refusals = {
        case.name.removeprefix("test_"): outcome(case, tmp_path / "case.onnx")
        for case in cases[operator]
        if has_our_types(case) and case.name != DISPUTED
    }
    assert None in refusals.values()
    for name, refusal in refusals.items():
        assert bool(refusal) == bool(re.fullmatch("|".join(REFUSED), name)), (name, refusal)
        assert not refusal or f"({operator}): firmstep" in refusal


def test_the_manual_lists_exactly_our_operators():
    section = (ROOT / "docs/onnx.md").read_text().split("## Operators")[1].split("\n## ")[0]
    cells = [line.split("|")[2] for line in section.splitlines() if line.startswith("|")]
    listed = re.findall(r"`(\w+)`", " ".join(cells))
    assert sorted(listed) == sorted([*OPERATORS, *ONLY_FOLDED, "Constant", "If"])
