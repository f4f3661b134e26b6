import pytest

from waypost.errors import InvalidInput
from waypost.memory.knowledge import Knowledge, Passage

MANUAL = """---
title: Manual
---
# Shop

## Returns

Goods can be sent back within 30 days.

```sh
# not a heading
```

Café pumps
----------

The XR-2041 needs a new filter every month.

### 保修

整机保修两年。
"""


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "docs/.git").mkdir(parents=True)
    (tmp_path / "docs/manual.md").write_text(MANUAL, "utf-8")
    (tmp_path / "docs/pumps.txt").write_text("The XR-2014 and the XL-2041 need no filter.")
    (tmp_path / "docs/.git/notes.txt").write_text("hidden")
    (tmp_path / "docs/logo.png").write_bytes(b"\x89PNG\0")
    return tmp_path / "docs"


def test_passages_keep_their_source_and_headings(folder):
    (folder.parent / "secret.txt").write_text("outside")
    (folder / "link.txt").symlink_to(folder.parent / "secret.txt")

    assert [passage.citation for passage in Knowledge(folder).passages()[1]] == [
        "docs/manual.md",
        "docs/manual.md > Shop > Returns",
        "docs/manual.md > Shop > Café pumps",
        "docs/manual.md > Shop > Café pumps > 保修",
        "docs/pumps.txt",
    ]


def test_long_text_is_split_at_sentences_and_loses_nothing():
    text = "这是一个完整的句子。" * 300

    parts = [passage.text for passage in Knowledge().add_text(text).passages()[1]]

    assert "".join(parts) == text
    assert len(parts) > 5 and all(part.endswith("。") for part in parts)


async def test_passages_are_found_by_meaning_by_exact_code_and_in_chinese(memory, folder):
    knowledge = Knowledge(folder)

    for query, heading in (("xr-2041", "Café pumps"), ("refund deadline", "Returns"), ("保修多久", "保修")):
        assert (await memory.look_up(knowledge, query))[0].headings[-1] == heading
    assert await memory.look_up(knowledge, "Who painted Guernica?") == []


async def test_only_what_changed_is_embedded_again_and_what_was_removed_is_gone(open_memory, words, folder):
    steps = []
    assert await open_memory(words).index(Knowledge(folder), progress=lambda *step: steps.append(step)) == 5
    assert steps[-1] == (5, 5)
    memory, knowledge = open_memory(words), Knowledge(folder)
    words.seen.clear()

    await memory.index(knowledge)
    (folder / "manual.md").write_text(MANUAL.replace("30 days", "60 days"), "utf-8")
    (folder / "pumps.txt").unlink()

    assert await memory.index(knowledge) == 4
    assert len(words.seen) == 1
    assert "60 days" in (await memory.look_up(knowledge, "days"))[0].text
    assert {passage.source for passage in await memory.look_up(knowledge, "filter")} == {"docs/manual.md"}


async def test_texts_replace_by_source_and_knowledge_bases_stay_apart(open_memory, words, capsys):
    memory = open_memory(words)
    shop = Knowledge(name="same").add_text("Opens at 8", "hours").add_text("Opens at 9", "hours")
    bank = Knowledge(name="same").add_text("Opens at 10", "hours")

    await memory.index(shop, progress=True)
    assert "Indexing knowledge" in capsys.readouterr().err
    assert await memory.look_up(bank, "opens") == [Passage("Opens at 10", "hours")]
    assert await memory.look_up(shop, "opens") == [Passage("Opens at 9", "hours")]
    assert await memory.look_up(shop.remove("hours"), "opens") == []


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8-sig", "\r\n"), ("utf-16", "\r\n"), ("utf-8", "\r")])
def test_a_file_reads_the_same_however_it_was_saved(folder, encoding, newline):
    clean = Knowledge(folder).passages()[1]

    (folder / "manual.md").write_bytes(MANUAL.replace("\n", newline).encode(encoding))

    assert Knowledge(folder).passages()[1] == clean


@pytest.mark.parametrize("data", ["保修两年".encode("gbk"), "café".encode("cp1252"), b"a\0b\0"])
async def test_a_file_that_is_not_unicode_text_is_named(plain_memory, folder, data):
    (folder / "old.txt").write_bytes(data)

    with pytest.raises(InvalidInput, match=r"old\.txt is not UTF-8"):
        await plain_memory.index(Knowledge(folder))


@pytest.mark.parametrize("name", ["manual.PDF", "manual.rtf"])
def test_a_formatted_document_is_refused_at_once(tmp_path, name):
    (tmp_path / name).touch()

    with pytest.raises(InvalidInput, match="formatted document"):
        Knowledge(tmp_path / name)


def test_a_folder_with_nothing_to_read_is_reported(tmp_path, caplog):
    (tmp_path / "manual.pdf").write_bytes(b"%PDF-1.7")

    assert Knowledge(tmp_path).passages()[1] == []
    assert "holds no text" in caplog.text


def test_a_mistyped_path_is_refused_at_once():
    with pytest.raises(InvalidInput, match="no file or folder"):
        Knowledge("dcos")
