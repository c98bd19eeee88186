import numpy as np
import onnx
import pytest
from onnx import helper

import firmstep
from firmstep import ort
from ort_adapter.traces import FILES

INPUTS = ["learning_rate", "step", "params", "gradients", "first", "second"]


def adamw(inputs=INPUTS, domain="com.microsoft", **attributes):
    return helper.make_node("AdamWOptimizer", inputs, ["updated"], domain=domain, **attributes)


def sgd(gradients="gradients"):
    inputs = ["learning_rate", "params", gradients]
    return helper.make_node("SGDOptimizerV2", inputs, ["updated"], domain="com.microsoft")


def clip(**attributes):
    return helper.make_node(
        "InplaceClipGradNorm", ["gradients"], ["clipped"], domain="com.microsoft", **attributes
    )


def build(path, **keywords):
    return ort.optimizer_from_graph(path, {"w": np.ones(3, np.float32)}, **keywords)


@pytest.fixture
def graph(tmp_path):
    def save(*nodes):
        onnx.save(helper.make_model(helper.make_graph(nodes, "g", [], [])), tmp_path / "g.onnx")
        return tmp_path / "g.onnx"

    return save


def test_absent_attributes_take_the_operators_defaults(graph):
    opt = build(graph(adamw()))
    group = opt.groups[0]
    assert isinstance(opt, firmstep.AdamW)
    expected = np.float32([0.9, 0.999, 1e-8, 0.01]).tolist()
    assert [*group.betas, group.eps, group.weight_decay] == expected
    assert (group.variant, group.correct_bias, opt.max_grad_norm) == ("torch", True, None)
    assert opt.lr == 0.001


def test_mode_1_without_bias_correction(graph):
    group = build(graph(adamw(adam_mode=1, correct_bias=0))).groups[0]
    assert (group.variant, group.correct_bias) == ("huggingface", False)


@pytest.mark.parametrize(("attributes", "norm"), [({}, 1), ({"max_norm": 3}, 3)])
def test_a_clip_node_with_a_default_or_integer_norm(graph, attributes, norm):
    opt = build(graph(clip(**attributes), sgd("clipped")))
    assert isinstance(opt, firmstep.SGD)
    assert opt.max_grad_norm == norm


def test_the_ort_format_gives_the_same_optimizer():
    first, second = (build(FILES / f"optimizer_adamw_clip.{kind}") for kind in ("onnx", "ort"))
    assert first.groups[0].settings == second.groups[0].settings
    assert first.max_grad_norm == second.max_grad_norm == pytest.approx(1.3)


def test_keywords_win_over_the_graph():
    path = FILES / "optimizer_adamw_clip.onnx"
    opt = build(path, weight_decay=0.5, max_grad_norm=None, budget="8KiB")
    assert (opt.groups[0].weight_decay, opt.max_grad_norm, opt.memory.budget) == (0.5, None, 8192)


@pytest.mark.parametrize(
    ("nodes", "message"),
    [
        ([], "no optimizer node.*no nodes at all"),
        ([clip()], "no optimizer node.*InplaceClipGradNorm"),
        ([helper.make_node("LambOptimizer", [], [], domain="com.microsoft")], "LambOptimizer"),
        ([adamw(domain="other")], "no optimizer node.*other.AdamWOptimizer"),
        ([adamw(), adamw()], "2 optimizer nodes"),
        ([adamw(), sgd()], "2 optimizer nodes.*SGDOptimizerV2"),
        ([helper.make_node("Neg", ["gradients"], ["n"]), sgd("n")], "besides.*ai.onnx.Neg"),
        ([clip(), clip(), sgd("clipped")], "besides"),
        ([clip(), sgd()], "does not feed"),
        ([clip(norm_type="inf"), sgd("clipped")], "'inf'"),
        ([adamw([*INPUTS, "signal"])], "update signal"),
        ([adamw(adam_mode=2)], "adam_mode 2"),
        ([adamw(correct_bias=0)], "adam_mode 0 with correct_bias 0"),
        ([adamw(alpha="high")], "alpha that is no float"),
        ([adamw(adam_mode=1.0)], "adam_mode that is no int"),
        ([adamw(amsgrad=1)], "unknown attribute 'amsgrad'"),
    ],
)
def test_a_graph_that_we_cannot_follow_is_refused(graph, nodes, message):
    with pytest.raises(firmstep.InvalidExternalData, match=f"g.onnx .*{message}"):
        build(graph(*nodes))


def test_the_core_checks_the_attributes_ranges(graph):
    with pytest.raises(firmstep.InvalidArgument, match="betas"):
        build(graph(adamw(alpha=1.5)))


@pytest.mark.parametrize(
    ("name", "error", "message"),
    [
        ("absent.onnx", firmstep.NotFound, "absent.onnx"),
        (".", firmstep.AccessFailed, "folder"),
        ("initial.ckpt", firmstep.InvalidExternalData, "not an ONNX model"),
        ("training_model.onnx", firmstep.InvalidExternalData, "no optimizer node.*Gemm"),
    ],
)
def test_the_wrong_file(name, error, message):
    with pytest.raises(error, match=message):
        build(FILES / name)
