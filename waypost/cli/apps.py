"""Importing the user's code, and finding its workflows."""

import importlib
import importlib.util
import sys
import sysconfig
import traceback
from contextlib import redirect_stdout
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any

from waypost.errors import InvalidInput, describe

if TYPE_CHECKING:
    from waypost.graphs.definition import Definition


@dataclass(frozen=True)
class Code:
    """What commands take from the top level of the user's module."""

    workflows: "list[Definition]"
    deps: Any
    embeddings: Any
    reranker: Any
    scorers: Any


def load(app: str) -> Code:
    is_file = app.endswith(".py") or "/" in app or "\\" in app
    path = Path(app).expanduser().absolute()
    if is_file and not path.is_file():
        raise InvalidInput(f"There is no file {app}. Give --app the path of a .py file, or a module's name.")
    folder = str(path.parent if is_file else Path.cwd())
    if folder not in sys.path:
        sys.path.insert(0, folder)
    try:
        with redirect_stdout(sys.stderr):  # What the code prints is no part of a command's result.
            module = _import_file(path) if is_file else importlib.import_module(app)
    except (Exception, SystemExit) as error:
        raise InvalidInput(_explain(app, error)) from error
    given = (_value(module, name) for name in ("deps", "embeddings", "reranker", "scorers"))
    return Code(_workflows(module, app), *given)


def _import_file(path: Path) -> ModuleType:
    """Under the name that `import` would give it, so that siblings and stored states find the same types."""
    parts, root = [path.stem], path.parent
    while (root / "__init__.py").is_file() and root.name.isidentifier():
        parts, root = [root.name, *parts], root.parent
    if len(parts) > 1 and str(root) not in sys.path:
        sys.path.insert(1, str(root))
    name = ".".join(parts).removesuffix(".__init__")
    taken = sys.modules.get(name)
    if taken and getattr(taken, "__file__", None) == str(path):
        return taken
    if taken or name in sys.stdlib_module_names:
        name = f"{name}_app"
    spec = importlib.util.spec_from_file_location(name, path)
    if spec is None or spec.loader is None:
        raise InvalidInput("it is not a .py file")
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    try:
        spec.loader.exec_module(module)
    except BaseException:
        sys.modules.pop(name, None)
        raise
    return module


def _value(module: ModuleType, name: str) -> Any:
    found = vars(module).get(name)
    return None if isinstance(found, ModuleType) else found


def _workflows(module: ModuleType, app: str) -> "list[Definition]":
    from waypost.graphs.definition import Definition

    if (listed := _value(module, "workflows")) is not None:
        if not (isinstance(listed, list | tuple) and all(isinstance(each, Definition) for each in listed)):
            raise InvalidInput(
                f"`workflows` in {app} must be a list of agents, teams and workflows. "
                "Wrap a LangGraph graph in Workflow(name, graph)."
            )
        found = list(listed)
    else:
        found = [each for each in vars(module).values() if isinstance(each, Definition)]
    if not found:
        raise InvalidInput(
            f"{app} has no agent, team or workflow. Make one at its top level, or list them in `workflows`."
        )
    return list({id(each): each for each in found}.values())


def _explain(app: str, error: BaseException) -> str:
    if isinstance(error, SyntaxError) and error.filename and error.lineno:
        return f"{_near(error.filename)}:{error.lineno}: SyntaxError: {error.msg}. Correct that line."
    paths = sysconfig.get_paths()
    foreign = ("<", str(Path(__file__).parents[1]), paths["stdlib"], paths["purelib"], paths["platlib"])
    own = [f for f in traceback.extract_tb(error.__traceback__) if not f.filename.startswith(foreign)]
    cause = describe(error).rstrip(".")
    if isinstance(error, SystemExit):
        cause = 'the file exits when it is imported. Put that part under `if __name__ == "__main__":`'
    if own:
        return f"{_near(own[-1].filename)}:{own[-1].lineno}: {cause}."
    return f"Cannot import {app}: {cause}. Give --app the path of a .py file, or a module's name."


def _near(filename: str) -> Path:
    path = Path(filename)
    return path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path
