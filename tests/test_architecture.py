"""Imports point one way."""

import ast
import graphlib
import re

from support import ROOT

# Each may import only from those before it.
ORDER = """
    errors hook host files console hub config plugins documents tokenizer data rewards mesh ops model objectives optim
    placement step checkpoint run_data inputs sampling evaluation export planning loaded rollouts evaluating exporting
    training checking estimator harness serving cli
""".split()  # noqa: SIM905


def imports_of(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def modules():
    for path in (ROOT / "gpt_mesh").rglob("*.py"):
        part = path.relative_to(ROOT / "gpt_mesh").parts[0].removesuffix(".py")
        if not part.startswith("__"):
            yield part, path


def test_each_folder_imports_only_from_those_before_it():
    wrong = [
        f"{path.relative_to(ROOT)} imports {name}"
        for part, path in modules()
        for name in imports_of(path)
        if name.startswith("gpt_mesh.") and name.split(".")[1] not in ORDER[: ORDER.index(part) + 1]
    ]
    assert not wrong


def test_no_import_runs_in_a_circle():
    """Also those inside functions, and those that only types need."""
    paths = {
        ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
        for _, path in modules()
    }
    graph = {
        name: {other if other in paths else other.rpartition(".")[0] for other in imports_of(path)}
        & paths.keys()
        for name, path in paths.items()
    }
    assert len([*graphlib.TopologicalSorter(graph).static_order()]) == len(paths)


def test_only_the_objectives_and_gpt_neos_keys_know_which_one_is_in_use():
    asking = {
        str(path.relative_to(ROOT / "gpt_mesh"))
        for part, path in modules()
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.Attribute) and node.attr in ("mlm_training", "entmax_loss", "objective_name")
        if part != "objectives"
    }
    # The last two only pass the name on: as a key's value, and to look up a plug-in.
    assert asking == {"config/objective.py", "config/config.py", "plugins.py"}


def test_only_the_shim_imports_tensorflows_private_parts():
    private = ("tensorflow.python", "tensorflow.compiler", "tensorflow.core", "mesh_tensorflow")
    assert {
        path.name for _, path in modules() if any(name.startswith(private) for name in imports_of(path))
    } == {"shim.py"}


def test_no_module_uses_anothers_private_names():
    """Only two files may, for TensorFlow's and for JAX's."""
    wrong = []
    for _, path in modules():
        tree = ast.parse(path.read_text())
        defined = {node.name for node in ast.walk(tree) if isinstance(node, ast.FunctionDef)}
        attributes = [node for node in ast.walk(tree) if isinstance(node, ast.Attribute)]
        defined |= {node.attr for node in attributes if isinstance(node.ctx, ast.Store)}
        used = [node.attr for node in attributes if getattr(node.value, "id", "") not in ("self", "os")]
        used += [name.rpartition(".")[2] for name in imports_of(path)]
        private = {name for name in used if re.match(r"_(?!_|replace$|fields$|asdict$)", name)} - defined
        wrong += [f"{path.name}: {name}" for name in private if path.name not in ("shim.py", "pjrt.py")]
    assert not wrong
