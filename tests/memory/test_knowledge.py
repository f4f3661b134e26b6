import pytest

from waypost import Agent, InvalidInput, Runner, Settings
from waypost.memory.knowledge import Knowledge, Passage
from waypost.testing import ScriptedModel, call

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


async def test_knowledge_bases_with_a_path_in_common_do_not_embed_again_in_turn(open_memory, words, folder):
    memory, small, large = open_memory(words), Knowledge(folder), Knowledge(folder).add_text("Opens at 9", "hours")
    assert [await memory.index(each) for each in (large, small)] == [6, 5]
    words.seen.clear()

    assert [await memory.index(each) for each in (large, small.add_text("Closed", "sunday"))] == [6, 6]
    assert words.seen == ["sunday\nClosed"]


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8-sig", "\r\n"), ("utf-16", "\r\n"), ("utf-8", "\r")])
def test_a_file_reads_the_same_however_it_was_saved(folder, encoding, newline):
    clean = Knowledge(folder).passages()[1]

    (folder / "manual.md").write_bytes(MANUAL.replace("\n", newline).encode(encoding))

    assert Knowledge(folder).passages()[1] == clean


@pytest.mark.parametrize("data", ["保修两年".encode("gbk"), "café".encode("cp1252"), b"a\0b\0"])
async def test_a_file_that_is_not_unicode_text_is_named_once_and_the_rest_is_searched(
    plain_memory, folder, data, caplog
):
    (folder / "old.txt").write_bytes(data)

    knowledge = Knowledge(folder)

    assert [await plain_memory.index(knowledge) for _ in range(2)] == [5, 5]
    assert caplog.text.count("old.txt is not UTF-8") == caplog.text.count("logo.png") == 1


@pytest.mark.parametrize("name", ["manual.DOC", "manual.rtf"])
def test_a_document_that_has_no_reader_is_refused_at_once(tmp_path, name):
    (tmp_path / name).touch()

    with pytest.raises(InvalidInput, match=r"Save it as \.docx"):
        Knowledge(tmp_path / name)


def test_a_folder_with_nothing_to_read_is_reported(tmp_path, caplog):
    (tmp_path / "slides.pptx").touch()

    assert Knowledge(tmp_path).passages()[1] == []
    assert "slides.pptx is a formatted document" in caplog.text and "holds no text" in caplog.text


def test_a_mistyped_path_is_refused_at_once():
    with pytest.raises(InvalidInput, match="no file or folder"):
        Knowledge("dcos")


@pytest.mark.parametrize(("edge", "gap"), [("|", " "), ("", " "), ("|", " " * 30)])
def test_each_part_of_a_long_table_has_its_header_and_no_row_is_lost(edge, gap):
    rows = [("Part", "Net"), ("---", "---"), *((f"K-{n}", n) for n in range(300))]
    table = "\n".join(f"{edge}{name}{gap}|{net}{edge}" for name, net in rows)

    before, *parts, after = Knowledge().add_text(f"In euros:\n{table}\n\nVAT is extra.").passages()[1]

    assert (before.text, after.text) == ("In euros:", "VAT is extra.")
    assert len(parts) > 2 and all(part.text.startswith(f"{edge}Part |Net") for part in parts)
    assert sum(part.text.count("K-") for part in parts) == 300


def test_a_row_too_long_for_a_passage_names_its_columns_and_itself_in_each_part():
    table = f"| Part | Notes | Net |\n|---|---|---|\n| K-1 | {'Keep it dry. ' * 200} | 7 |"

    parts = [passage.text for passage in Knowledge().add_text(table).passages()[1]]

    assert len(parts) > 2 and all(part.startswith(("Part: K-1\nNotes: ", "Part: K-1\nNet: ")) for part in parts)
    assert "".join(parts).count("Keep it dry.") == 200 and parts[-1].endswith("Net: 7")


def test_what_markdown_does_not_show_is_not_indexed(tmp_path):
    (file := tmp_path / "page.md").write_text(
        "<!--\n# Draft\n\nsecret\n-->\nOpen<!-- secret --> daily. ![Map](data:image/png;base64,c2VjcmV0)\n\n"
        "<script>secret()</script>\n\nWrite `<!-- so -->`.\n\n```\n<!-- or so -->\n```\n"
    )

    (passage,) = Knowledge(file).passages()[1]

    assert passage.text == "Open daily. ![Map]()\n\nWrite `<!-- so -->`.\n\n```\n<!-- or so -->\n```"


@pytest.mark.sqlite_only
async def test_a_source_with_roles_is_found_only_with_one_of_them(open_memory, words, folder):
    (folder / "hr").mkdir()
    (folder / "hr/pay.md").write_text("The car allowance is 300.")
    (folder / "hr-news.md").write_text("The car park is closed.")
    (folder / "shortcut.md").symlink_to(folder / "hr/pay.md")
    knowledge = Knowledge(folder).add(folder / "hr", roles=["hr", "board"]).add_text("A car", "plan", roles="board")
    memory = open_memory(words)

    async def sources(query, *roles):
        return {passage.source for passage in await memory.look_up(knowledge, query, 10, roles=roles)}

    for query in ("car", "automobile"):
        assert await sources(query) == await sources(query, "sales") == {"docs/hr-news.md"}
        assert await sources(query, "hr") == {"docs/hr-news.md", "docs/hr/pay.md", "docs/shortcut.md"}
        assert "plan" in await sources(query, "board")
    knowledge.add(folder / "hr-news.md", roles=["hr"])
    assert await sources("car") == set()


@pytest.mark.parametrize(("roles", "sees_pay"), [([], False), (["hr"], True)])
def test_an_agent_searches_with_its_runs_roles_and_a_broken_file_fails_no_run(tmp_path, folder, roles, sees_pay):
    (folder / "broken.txt").write_bytes(b"\xff\0")
    knowledge = Knowledge(folder).add_text("The filter allowance is 300.", "pay", roles=["hr"])
    agent = Agent("a", model=ScriptedModel([call("search_knowledge", query="filter"), "Done."]), knowledge=knowledge)

    with Runner(settings=Settings(db=str(tmp_path / "w.db"), memory={"embedder": "none"})) as runner:
        run = runner.run(agent, "Go.", roles=roles)

    found = next(message.text for message in run.messages if message.type == "tool")
    assert (run.status, "XR-2041" in found, "allowance" in found) == ("completed", True, sees_pay)


def test_a_limit_to_roles_is_not_lifted_by_renaming_its_folder(tmp_path, caplog):
    (hr := tmp_path / "hr").mkdir()
    (hr / "pay.md").write_text("Ann earns 300.")
    (tmp_path / "hours.md").write_text("We open at nine.")
    knowledge = Knowledge(tmp_path).add(hr, roles=["hr"])

    def open_to_all():
        return [each.text for each in knowledge.passages()[1] if not each.roles]

    assert open_to_all() == ["We open at nine."]
    renamed = hr.rename(tmp_path / "人事")
    assert open_to_all() == ["We open at nine."] and f"{hr} is limited to roles, and is gone" in caplog.text
    knowledge.add(renamed, roles=["hr"]).remove(hr)
    (tmp_path / "news.md").write_text("We have moved.")
    assert open_to_all() == ["We open at nine.", "We have moved."] and len(knowledge.passages()[1]) == 3


def test_a_limit_to_roles_is_not_lifted_by_a_removal_or_a_second_add(tmp_path):
    (hr := tmp_path / "hr").mkdir()
    (hr / "pay.md").write_text("Salaries are secret.")
    knowledge = Knowledge(tmp_path).add(hr, roles=["hr"]).add(hr)
    with pytest.raises(InvalidInput, match="others would find it"):
        knowledge.remove(hr)
    assert [bool(each.roles) for each in knowledge.passages()[1]] == [True]
