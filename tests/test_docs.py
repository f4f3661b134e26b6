"""Every example in the README and the docs runs or is valid, and every link between them leads somewhere."""

import ast
import asyncio
import inspect
import json
import lzma
import re
import shlex
import sys
import tomllib
from importlib import import_module
from pathlib import Path
from types import ModuleType

import pytest
import typer

import waypost
from waypost.cli import build
from waypost.evals import load_cases
from waypost.settings import Settings

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
RELEASED = json.loads(lzma.decompress((ROOT / "tests/frozen/0.1.0/examples.json.xz").read_bytes()))
"""The Python examples in the README and the docs of 0.1.0, by page."""


def examples(page, language="python"):
    return re.findall(rf"^```(?:{language})\n(.*?)^```", page.read_text(encoding="utf-8"), re.DOTALL | re.MULTILINE)


@pytest.mark.parametrize("page", [page for page in PAGES if examples(page)], ids=lambda page: page.name)
def test_a_pages_examples_run_in_order(page, monkeypatch, request):
    if page.name == "embedding.md":
        for variable in ("DATABASE_URL", "WAYPOST_DB"):
            monkeypatch.setenv(variable, request.getfixturevalue("new_postgres_db")())
    run_in_order(page.name, examples(page), monkeypatch)


@pytest.mark.parametrize("page", RELEASED)
def test_the_examples_of_the_last_release_still_run(page, monkeypatch):
    run_in_order(page, RELEASED[page], monkeypatch)


def run_in_order(page, sources, monkeypatch):
    module = ModuleType("manual")
    monkeypatch.setitem(sys.modules, module.__name__, module)
    for number, source in enumerate(sources, 1):
        code = compile(source, f"{page}, example {number}", "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT)
        if inspect.iscoroutine(result := eval(code, vars(module))):
            asyncio.run(result)


def test_the_settings_that_pages_show_are_valid():
    shown = [tomllib.loads(source) for page in PAGES for source in examples(page, "toml")]
    assert len([Settings.model_validate(each) for each in shown]) > 5


def test_the_cases_that_pages_show_are_valid():
    [source] = [source for page in PAGES for source in examples(page, "yaml")]
    Path("cases.yaml").write_text(source, encoding="utf-8")
    assert len(load_cases("cases.yaml")) == 2


def test_the_commands_that_pages_show_exist_and_take_their_options():
    pages = [*PAGES, *ROOT.glob("examples/*/README.md")]
    blocks = "".join(source for page in pages for source in examples(page, "sh|console"))
    lines = re.findall(r"^(?:\$ )?(?:\w+=\S+ )*waypost (.+)", blocks, re.MULTILINE)
    assert len(lines) > 40
    root = typer.main.get_command(build())
    for line in lines:
        command, words = root, shlex.split(line, comments=True)
        while words and words[0] in getattr(command, "commands", ()):
            command = command.commands[words.pop(0)]
        assert not hasattr(command, "commands"), line
        command.make_context(line, words)


def anchors(page):
    headings = re.findall(r"^#+ (.+)", page.read_text(encoding="utf-8"), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_links_lead_to_a_file_and_a_heading():
    broken = []
    for page in [*PAGES, ROOT / "CHANGELOG.md", *ROOT.glob("examples/*/README.md")]:
        for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
            target = page.parent / path if path else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append(f"{page.name} links to {path}#{anchor}")
    assert broken == []


@pytest.mark.parametrize("contents", ["README.md", "docs/index.md", "mkdocs.yml"])
def test_each_table_of_contents_lists_every_page(contents):
    listed = {"index.md", *re.findall(r"[\w.-]+\.md", (ROOT / contents).read_text(encoding="utf-8"))}
    assert [page.name for page in PAGES[1:] if page.name not in listed] == []


def test_the_example_settings_are_valid_and_show_the_true_defaults():
    lines = (ROOT / "configs/waypost.toml").read_text().splitlines()
    shown = [re.sub(r"^# (?=\w+ = |\[)", "", line) for line in lines]
    assert Settings.model_validate(tomllib.loads("\n".join(shown))).mcp.keys() == {"files"}
    defaults = [
        line for line in shown[: shown.index(next(x for x in shown if x.startswith("[mcp")))] if "Example" not in line
    ]
    from_file = Settings.model_validate(tomllib.loads("\n".join(defaults)))
    assert from_file.model_dump() == Settings(db=".waypost/waypost.db").model_dump()


def test_the_example_versions_are_valid():
    agent = waypost.Agent("support", model="openai:gpt-5", versions=ROOT / "configs/support.versions.toml")
    assert agent.at(agent.pin(None, "v2")[1]).limits.turns == 15


def test_every_public_name_imports():
    assert all(getattr(waypost, name).__name__ == name for name in waypost.__all__)


@pytest.mark.parametrize("package", ["waypost", "waypost.evals", "waypost.server", "waypost.testing"])
def test_the_reference_has_every_public_name(package):
    listed = (ROOT / "docs/reference.md").read_text(encoding="utf-8").splitlines()
    assert [name for name in import_module(package).__all__ if f"::: {package}.{name}" not in listed] == []
