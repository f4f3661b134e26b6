import pytest
from markdown_it import MarkdownIt

from examples.meeting_minutes import checks, merging
from examples.meeting_minutes.markdown import render
from examples.meeting_minutes.parts import Part
from examples.meeting_minutes.records import Change, Item, Merge, Minutes, Source
from examples.meeting_minutes.transcript import parse
from tests.examples.minutes_kit import note


def checked(text, *notes):
    transcript = parse(text)
    return checks.check(notes, Part(1, transcript.turns), transcript.attendees)


def item(turn, text, kind="action", **more):
    source = Source(turn=turn, line=None, time=None, speaker="Ann", quote=f"quote {turn}", note=text)
    return Item(kind=kind, text=text, sources=[source], **more)


@pytest.mark.parametrize(
    ("text", "given", "owner", "confirmed"),
    [
        ("Ann Lee: I'll send the list.\nRaj: Good.", "ann", "Ann Lee", True),
        ("Ann: Raj, send the list please.\nRaj Patel: Fine.", "Raj Patel", "Raj Patel", True),
        ("Ann: Who can send the list?\nRaj: I can.", "Raj", "Raj", True),
        ("Ann: Raj, can you send the list?\nRaj: Sure.", "Ann", "Ann", False),
        ("Ann: Raj, can you send the list?\nRaj: No, I'm away.", "Raj", "Raj", False),
        ("Ann: Raj, can you send the list?\nMia: Sure.\nRaj: Ok.", "Mia", "Mia", False),
        ("Ann: I can't send the list.\nRaj: Pity.", "Ann", "Ann", False),
        ("Ann: We must send the list.\nRaj: Hm.", "Raj", "Raj", False),
        ("Ann: We will send the list.\nWill Ng: Hm.", "Will Ng", "Will Ng", False),
        ("Ann: Zoe should send the list.\nRaj: Hm.", "Zoe", None, False),
        ("Ann Lee: I'll send the list.\nAnn Ng: Hm.", "Ann", None, False),
        ("张三：小梅，你来 send the list。\n李小梅：好。", "小梅", "李小梅", True),
        ("张三：我周五之前去 send the list。\n李小梅：好。", "张三", "张三", True),
        ("张三：我不会 send the list。\n李小梅：好。", "张三", "张三", False),
        ("Ann: Raj, can you send the list?\nRaj: Sorry, I don't have time.", "Raj", "Raj", False),
        ("Ann: Raj, can you send the list?\nRaj: Nope.", "Raj", "Raj", False),
        ("Ann: Okay, we must send the list.\nRaj: Hm.", "Ann", "Ann", False),
        ("张三：李四，你来 send the list。\n李四：我不负责这个。", "李四", "李四", False),
        ("张三：李四，你来 send the list。\n李四：没问题。", "李四", "李四", True),
        ("张三：谁来 send the list？\n李四：好像是王五。", "李四", "李四", False),
        ("张三：我觉得李四来 send the list 比较好。\n李四：嗯。", "张三", "张三", False),
        ("张三：我们下次开会再 send the list。\n李四：嗯。", "张三", "张三", False),
        ("李四：张三丰，你来 send the list。\n张三：嗯。\n张三丰：好。", "张三", "张三", False),
    ],
)
def test_an_owner_is_an_attendee_and_is_confirmed_only_if_that_was_said(text, given, owner, confirmed):
    [action], _ = checked(text, note("action", 1, "send the list", owner=given))
    assert (action.owner, action.owner_confirmed) == (owner, confirmed)
    assert action.outsider == (None if owner else given)


@pytest.mark.parametrize(
    ("before", "confirmed"),
    [("Raj, will you?", True), ("Can someone do it?", True), ("Mia, will you?", False), ("Sales are up.", False)],
)
def test_a_yes_confirms_only_whoever_was_asked(before, confirmed):
    text = f"Ann: {before}\nRaj: Okay, the list goes out today.\nMia: Hm."
    [action], _ = checked(text, note("action", 2, "the list goes out", owner="Raj"))
    assert action.owner_confirmed is confirmed


@pytest.mark.parametrize(("said", "due"), [("next Friday", "Friday"), ("下周五", "周五"), ("二十五号", "五号")])
def test_the_end_of_a_date_is_not_that_date(said, due):
    notes = [note("action", 1, "send the list", due=each) for each in (due, said)]
    actions, _ = checked(f"Ann: I'll send the list {said}.", *notes)
    assert [action.due_confirmed for action in actions] == [False, True]


@pytest.mark.parametrize(
    ("due", "confirmed"), [("by May 15", True), ("May 1", False), ("2026-05-15", False), (None, False)]
)
def test_a_date_is_confirmed_only_in_the_words_that_were_said(due, confirmed):
    [action], _ = checked("Ann: I'll send the list by May 15.", note("action", 1, "send the list", due=due))
    assert (action.due, action.due_confirmed) == (due, confirmed)


def test_a_name_or_date_from_far_back_in_a_long_speech_confirms_nothing():
    text = f"Ann: Raj came on Monday. {'Sales are up. ' * 50} We must send the list.\nRaj: Hm."
    [action], _ = checked(text, note("action", 1, "send the list", owner="Raj", due="Monday"))
    assert not action.owner_confirmed
    assert not action.due_confirmed


def test_a_place_is_where_the_quote_really_is():
    items, problems = checked(
        "Ann: Hello all.\nRaj: The reader fails\nRaj: every single day.",
        note("risk", 1, "reader fails, every single day"),
        note("decision", 2, "we buy a new reader"),
        note("topic", 1, "..."),
        note("topic", 3, "Hello"),
    )
    assert [(each.sources[0].turn, each.sources[0].line, each.sources[0].speaker) for each in items] == [(2, 2, "Raj")]
    assert len(problems) == 3


def test_no_merge_can_drop_an_item_or_join_two_peoples_work():
    items = merging.checklist(
        [
            item(1, "Send it.", owner="Ann"),
            item(2, "Send it soon.", owner="Ann", due="Friday"),
            item(3, "Send it.", owner="Raj"),
            item(4, "Launch on the 3rd.", "decision"),
            item(5, "Launch on the 10th.", "decision"),
            item(6, "The very last word.", "risk"),
        ]
    )
    careless = Merge(
        same=[[1, 2, 3, 4, 5, 6, 99], []], changed=[Change(earlier=4, later=5), Change(earlier=6, later=1)]
    )
    merged = merging.merged(items, [careless])
    assert [[source.turn for source in each.sources] for each in merged] == [[1, 2], [3], [4], [5], [6]]
    assert (merged[0].due, merged[2].changed_at.turn, merged[4].changed_at) == ("Friday", 5, None)


@pytest.mark.parametrize(
    "text",
    [
        "<script>alert(1)</script> &amp; <!channel>",
        "![x](http://example.test/a.png) [y](javascript:z) <http://example.test>",
        "# **bold** `code` ~~gone~~ a|b _c_ \\",
        "1. first",
        "--- ",
        "> one\n\n## Decisions\n- two",
    ],
)
def test_what_was_said_stays_text_in_the_markdown(text):
    def page(said):
        source = Source(turn=1, line=1, time=None, speaker=said, quote=said, note=said + "!")
        action = Item(kind="action", text=said, sources=[source], outsider=said, due=said)
        empty = {name: [] for name in ("topics", "decisions", "risks", "gaps")}
        minutes = Minutes(
            title=said,
            language="en",
            heading=[said],
            attendees=[said],
            turns=1,
            actions=[action],
            loose_ends=[source],
            **empty,
        )
        blocks = MarkdownIt().enable(["table", "strikethrough"]).parse(render(minutes))
        return [token for block in blocks for token in (block, *(block.children or ()))]

    tokens = page(text)
    assert [token.type for token in tokens] == [token.type for token in page("plain")]
    assert " ".join(text.split()) in [token.content for token in tokens if token.type == "text"]
