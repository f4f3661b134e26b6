"""Without an extra, what needs it says which one to install, and the rest goes on working."""

import re
import sys
import tomllib
from pathlib import Path

import pytest

from waypost import Agent, InvalidInput, Knowledge, Runner

ROOT = Path(__file__).parents[1]
EXTRAS = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]


@pytest.mark.parametrize(("name", "library"), [("a.pdf", "pypdfium2"), ("a.DOCX", "mammoth"), ("a.xlsx", "openpyxl")])
def test_a_document_names_its_extra_and_the_rest_of_its_folder_is_read(name, library, tmp_path, monkeypatch, caplog):
    monkeypatch.setitem(sys.modules, library, None)
    (tmp_path / name).write_bytes(b"")
    (tmp_path / "hours.md").write_text("We open at nine.")

    with pytest.raises(InvalidInput, match=r"waypost\[documents\]"):
        Knowledge(name)
    assert [passage.text for passage in Knowledge(tmp_path).passages()[1]] == ["We open at nine."]
    assert f"{name} needs the documents extra" in caplog.text


@pytest.mark.parametrize(("provider", "extra"), [("openai", "openai"), ("google_genai", "google")])
def test_a_model_names_its_providers_extra(provider, extra, monkeypatch):
    def not_installed(*args, **kwargs):
        raise ImportError

    monkeypatch.setattr("langchain.chat_models.init_chat_model", not_installed)
    monkeypatch.setenv(f"{extra.upper()}_API_KEY", "a-key")

    with Runner() as runner, pytest.raises(InvalidInput, match=rf"waypost\[{extra}\]"):
        runner.run(Agent("support", model=f"{provider}:any"), "Hello.")


def test_each_extra_that_a_message_names_exists():
    source = "".join(path.read_text(encoding="utf-8") for path in ROOT.glob("waypost/**/*.py"))
    assert {"documents", "postgres"} <= set(re.findall(r"'waypost\[(\w+)\]'", source)) <= EXTRAS.keys()
