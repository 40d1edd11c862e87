"""The import graph of the source. import-linter checks the direction of the layers."""

import ast
import graphlib
import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[1]


def find_modules():
    """Each module's path by its import name."""
    paths = {path.relative_to(ROOT / "src"): path for path in ROOT.glob("src/**/*.py", recurse_symlinks=True)}
    return {
        ".".join(relative.with_suffix("").parts).removesuffix(".__init__"): path for relative, path in paths.items()
    }


def test_modules_have_no_import_cycle():
    modules = find_modules()
    graph = {}
    for name, path in modules.items():
        statements = [node for node in ast.walk(ast.parse(path.read_text())) if isinstance(node, ast.ImportFrom)]
        imported = [(node.module, f"{node.module}.{alias.name}") for node in statements for alias in node.names]
        graph[name] = {submodule if submodule in modules else package for package, submodule in imported} & {*modules}
    assert "inrole.models.hf.model" in list(graphlib.TopologicalSorter(graph).static_order())


def test_importing_sets_no_environment_variable():
    script = (
        "import os, datasets, lightning, peft, transformers; before = dict(os.environ); "
        "import inrole.cli.lightning_cli, inrole.chatbot; print(sorted(os.environ.items() - before.items()))"
    )
    environment = {name: value for name, value in os.environ.items() if not name.endswith("CACHE_CAPACITY")}
    assert subprocess.check_output([sys.executable, "-c", script], env=environment, text=True) == "[]\n"
