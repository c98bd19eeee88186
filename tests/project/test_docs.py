"""The manual's samples run, and its other commands and its links name things that exist."""

import inspect
import json
import os
import re
import shlex
from pathlib import Path

import numpy as np
import onnx
import pytest
from safetensors.numpy import save_file

import firmstep
from firmstep.cli import main
from support.pages import ROOT, blocks, prose, run_samples, sample

MANUAL = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
PAGES = [*MANUAL, ROOT / "CHANGELOG.md"]
# ONNX Runtime's page runs in that runtime's own environment, under `make test-ort`.
RUNNABLE = [
    page
    for page in PAGES
    if any(block.runnable for block in blocks(page)) and page.name != "onnxruntime.md"
]
WITH_DIAGRAMS = "architecture.md", "program-format.md"
INLINE_COMMAND = r"`((?:firmstep|make|pip|[\w./-]*(?:python|pytest|\.sh)) [^`]+)`"


def zeros(shapes):
    return {name: np.zeros(shape, np.float32) for name, shape in shapes.items()}


@pytest.fixture
def readers_folder(tmp_path):
    """The checkout's sources, and the models that the pages take the reader to have."""
    for name in ("runtime", "tests", "examples"):
        (tmp_path / name).symlink_to(ROOT / name)
    layers = {"hidden.weight": (64, 64), "hidden.bias": 64, "output.weight": (10, 64)}
    save_file(zeros(layers), tmp_path / "model.safetensors")
    shards = {"q.weight": "model-0.safetensors", "q.lora_A.weight": "model-1.safetensors"}
    for name, shard in shards.items():
        save_file(zeros({name: (8, 64)}), tmp_path / shard)
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": shards}))
    norm = zeros({"bn.weight": 8, "bn.running_mean": 8})
    tensors = list(map(onnx.numpy_helper.from_array, norm.values(), norm))
    graph = onnx.helper.make_graph([], "resnet", [], [], tensors)
    onnx.save(onnx.helper.make_model(graph), tmp_path / "resnet.onnx")
    return tmp_path


@pytest.mark.parametrize("page", RUNNABLE, ids=lambda page: page.name)
def test_the_samples_of_a_page_run_in_order(page, readers_folder):
    run_samples(page, readers_folder)


def test_the_readmes_sample_resumes_when_it_is_run_again(tmp_path):
    run_samples(ROOT / "README.md", tmp_path)
    checkpoint = (tmp_path / "run.fstep").read_bytes()
    run_samples(ROOT / "README.md", tmp_path)
    assert (tmp_path / "run.fstep").read_bytes() == checkpoint


def source_of(folder, pattern="*.py"):
    return "".join(path.read_text() for path in (ROOT / folder).rglob(pattern))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_block_is_checked(page):
    assert not re.search("```|~~~", prose(page)), "a block is indented, or has an odd fence"
    call = rf"""\bsample\(\s*"{re.escape(page.name)}",\s*"([^"]+)"\s*\)"""
    fetched = [sample(page.name, phrase) for phrase in re.findall(call, source_of("tests"))]
    for block in blocks(page):
        assert block.runnable or not block.output, f"nothing compares this:\n{block.output}"
        if block.language == "py":
            assert block.text in source_of("python"), f"the source has no:\n{block.text}"
        elif block.language != "text" or page.name not in WITH_DIAGRAMS:
            is_checked = block.language in ("python", "sh") or block.text in fetched
            assert is_checked, f"no test fetches this with sample():\n{block.text}"


def test_the_reference_has_the_real_signatures():
    shown = sample("reference.md", "load_program(") + sample("reference.md", "AdamW(")
    calls = re.findall(r"^(\w+)\((.*?)\)$", shown, re.MULTILINE | re.DOTALL)
    assert [name for name, _ in calls] == ["compile", "load_program", "AdamW", "Adam", "SGD"]
    for name, parameters in calls:
        documented = eval(f"(lambda {parameters.replace('...', '**options')}: None)")
        assert parameters_of(documented) == parameters_of(getattr(firmstep, name)), name


def parameters_of(function):
    parameters = inspect.signature(function).parameters.values()
    return [(p.name, p.kind, p.default) for p in parameters if p.kind != p.VAR_KEYWORD]


def assert_has(text, pattern, names):
    missing = [n for n in names if not re.search(pattern.format(re.escape(n)), text, re.MULTILINE)]
    assert not missing


def check_command(words, folder, capsys):
    options = [word for word in words if word.startswith("--")]
    word = r"(?<![\w-]){}(?![\w-])"
    match words:
        case ["make", *targets]:
            assert_has((folder / "Makefile").read_text(), "^{}:", targets)
        case ["pip", "install", *requirements]:
            extras = re.findall(r"\.\[(.*?)\]", " ".join(requirements))
            assert_has((ROOT / "pyproject.toml").read_text(), "^{} = ", extras)
            tested = [name for name in requirements if not name.startswith(".")]
            assert_has((ROOT / "Makefile").read_text(), word, tested)
        case ["sudo", "apt-get", "install", *packages]:
            assert_has((ROOT / ".ci/run").read_text(), word, packages)
        case ["firmstep", command, *_]:
            with pytest.raises(SystemExit, match="0"):
                main([command, "--help"])
            assert_has(capsys.readouterr().out, word, options)
        case [program, *arguments] if program.endswith(("python", "pytest")):
            script = next(name for name in arguments if name.endswith(".py"))
            assert_has(Path(os.path.normpath(folder / script)).read_text(), word, options)
        case [program] if program.startswith("./"):  # built in the folder below its source
            assert (folder.parent / f"{program}.cpp").exists()
        case [program, *_]:
            assert os.access(folder / program, os.X_OK), f"no test knows the command {words}"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_commands_that_are_not_run_name_what_exists(page, capsys):
    scripts = [b.text for b in blocks(page) if b.language == "sh" and not b.runnable]
    for script in scripts + re.findall(INLINE_COMMAND, prose(page).replace("\n", " ")):
        folder = ROOT
        for command in re.split(r"\n|&&", script.strip()):
            words = shlex.split(command, comments=True)
            if words[0] == "cd":
                folder /= words[1]
            else:
                check_command(words, folder, capsys)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https:)([^)#\s]*)#?([^)\s]*)\)", prose(page)):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"


def test_pages_that_the_code_names_exist():
    code = source_of("python") + source_of("runtime", "*.*") + source_of("examples")
    named = set(re.findall(r"docs/[\w-]+\.md", code))
    assert set() < named <= {f"docs/{page.name}" for page in MANUAL}


def test_the_readme_lists_every_page():
    readme = MANUAL[0].read_text()
    assert [page.name for page in MANUAL[1:] if f"docs/{page.name}" not in readme] == []


def test_the_architecture_maps_every_folder():
    page = (ROOT / "docs/architecture.md").read_text()
    for root, pattern in (("python/firmstep", "*.py"), ("runtime", "*.[ch]")):
        folders = {file.parent.relative_to(ROOT / root) for file in (ROOT / root).rglob(pattern)}
        assert_has(page, "`{}/`", [str(folder) for folder in folders if folder.name])
