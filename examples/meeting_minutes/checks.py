"""Holding notes to the transcript, in code: their places, their owners and their dates."""

import re
from collections.abc import Iterable, Sequence

from examples.meeting_minutes.parts import Part
from examples.meeting_minutes.people import attendee
from examples.meeting_minutes.records import Item, Note, Source
from examples.meeting_minutes.text import HAN, one_line, says, words
from examples.meeting_minutes.transcript import Turn

NEARBY_TURNS = 2
NEARBY_CHARACTERS = 240
SMALL_TALK_WORDS = 40

# These match the output of `words`, in which "I'll" is "i ll" and each hanzi stands alone.
_I_WILL = (
    r"i (?:ll|will|can|shall|m going to|am going to|m gonna|m on it)(?! (?:t|not|never) )|let me(?! know)"
    r"|leave it (?:to|with) me|交 给 我"
)
_DOES = "(?:来|去|会|负 责|处 理|跟 进|把)"
_WHEN = "今明后天周星期下这本个月底初上中午晚早之以前内在到号日点一二两三四五六七八九十"
_HOW = "也就再先那边马立刻尽快可争取回头稍"
_PROMISE = re.compile(rf" (?:{_I_WILL}|我 (?:\S+ ){{0,6}}?(?<!不 ){_DOES}) ")
# With other words between 我 and the verb, the doer may be someone else: 我觉得李四来, 我们开会.
_OWN_PROMISE = re.compile(rf" (?:{_I_WILL}|我 (?:(?:[{_WHEN}{_HOW}]|\d+) ){{0,10}}{_DOES}) ")
_YES = re.compile(
    r" (?:yes|yeah|yep|sure|ok|okay|will do|of course|can do"
    r"|好(?! [像多久几])|行(?! [业政程])|可 以|没 问 题|收 到|嗯) "
)
_NO = re.compile(
    r" (?:no(?! problem)|not(?! a problem)|nope|nah|cannot|\w+n t|不(?! [错客])|没(?! (?:问 题|事|关 系))) "
)
_CHANGES_A_DATE = "(?<! next)(?<! last)(?<! after)(?<! [上下十])"
_ASKS = re.compile(r" (?:you|who|someone|anyone|你|您|谁) ")
_DECIDES = re.compile(
    r"\bwe(?:'ve| have)? (?:decided|agreed)\b|\baction item\b|\bdecision is\b|(?<![没未])决定|就这么定|定了",
    re.I,
)
_DEADLINE = re.compile(
    r"\b(?:by|before|on|until) (?:the )?(?:next |end of |\w+day\b|\d)|\btomorrow\b|\bnext week\b"
    r"|[周期][一二三四五六日天]|明天|后天|下周|月底|\d+ ?[号日]",
    re.I,
)
_EVERYDAY_WORDS = {"will", "may", "mark", "project", "product", "user", "team", "speaker"}
_NOBODY = {"", "none", "null", "n a", "unknown", "tbd", "unassigned", "无", "未 知", "待 定"}


def check(notes: Sequence[Note], part: Part, attendees: Sequence[str]) -> tuple[list[Item], list[str]]:
    """The notes that stand, as items, and what is wrong with the others, in words for the model."""
    turns = [turn for turn in part.turns if turn.text]
    items, problems = [], []
    for note in notes:
        if not one_line(note.text):
            problems.append(f"The note on turn {note.turn} has no text.")
        elif (index := _locate(note, turns)) is None:
            problems.append(f'Turn {note.turn} does not say "{one_line(note.quote)[:80]}". Copy its exact words.')
        else:
            items.append(_item(note, turns, index, attendees))
    if not notes and sum(len(words(turn.text).split()) for turn in turns) > SMALL_TALK_WORDS:
        problems.append("There are no notes. Give at least the topic.")
    return items, problems


def loose_ends(parts: Iterable[Part], items: Iterable[Item]) -> list[Source]:
    """Turns that sound like a decision or a dated promise, with no decision or action on or beside them."""
    cited = {source.turn for item in items if item.kind in ("decision", "action") for source in item.sources}
    found = []
    for part in parts:
        for turn in part.turns:
            if cited.isdisjoint(range(turn.number - 1, turn.number + 2)):
                found += [_source(turn, each) for each in _sentences(turn.text) if _is_binding(each)]
    return found


def _is_binding(sentence: str) -> bool:
    is_promise = _PROMISE.search(words(sentence)) and _DEADLINE.search(sentence)
    return bool(is_promise or _DECIDES.search(sentence.replace("’", "'")))


def _sentences(text: str) -> list[str]:
    return [each for each in re.split(r"(?<=[.!?]) |(?<=[。！？])", text) if each]


def _locate(note: Note, turns: list[Turn]) -> int | None:
    """The turn in which the quote begins. A model that is off by a few numbers is put right."""
    quote = words(note.quote)
    for index in sorted(range(len(turns)), key=lambda index: abs(turns[index].number - note.turn)):
        turn = turns[index]
        own = words(turn.text)
        if len(quote.split()) < 3 and (turn.number != note.turn or not quote.strip()):
            continue  # A word or two can be found anywhere, so they prove no other place.
        if 0 <= words(_run_on(turns, index)).find(quote) < len(own) - 1:
            return index
    return None


def _run_on(turns: list[Turn], index: int) -> str:
    """A turn with the next few of the same speaker: subtitles break a sentence wherever they like."""
    said = [turns[index].text]
    for turn in turns[index + 1 : index + 1 + NEARBY_TURNS]:
        if turn.speaker != turns[index].speaker:
            break
        said.append(turn.text)
    return " ".join(said)


def _source(turn: Turn, quote: str, note: str = "") -> Source:
    return Source(turn=turn.number, line=turn.line, time=turn.time, speaker=turn.speaker, quote=quote, note=note)


def _item(note: Note, turns: list[Turn], index: int, attendees: Sequence[str]) -> Item:
    text, turn = one_line(note.text), turns[index]
    item = Item(kind=note.kind, text=text, sources=[_source(turn, one_line(note.quote), text)])
    if note.kind != "action":
        return item
    here = _around(_run_on(turns, index), note.quote)
    before = words(turns[index - 1].text[-NEARBY_CHARACTERS:] if index else "")
    replies = turns[index + 1 : index + 1 + NEARBY_TURNS]
    named, due = _given(note.owner), _given(note.due)
    owner = named and attendee(named, attendees)
    nearby = [here, before, *(words(reply.text[:NEARBY_CHARACTERS]) for reply in replies)]
    return item.model_copy(
        update={
            "owner": owner,
            "owner_confirmed": bool(owner and _was_given_to(owner, turn.speaker, before, here, replies, attendees)),
            "outsider": None if owner else named,
            "due": due,
            "due_confirmed": bool(due and any(re.search(_CHANGES_A_DATE + words(due), each) for each in nearby)),
        }
    )


def _given(value: str | None) -> str | None:
    return None if value is None or words(value).strip() in _NOBODY else one_line(value)


def _around(text: str, quote: str) -> str:
    """The words near a quote. In a long speech, a name said minutes earlier confirms nothing."""
    said, wanted = words(text), words(quote)
    start = said.find(wanted)
    left = said.rfind(" ", 0, max(start - NEARBY_CHARACTERS, 0) + 1)
    right = said.find(" ", start + len(wanted) + NEARBY_CHARACTERS)
    return said[left:] if right < 0 else said[left : right + 1]


def _was_given_to(
    owner: str, speaker: str, before: str, here: str, replies: list[Turn], attendees: Sequence[str]
) -> bool:
    """They took it on, said yes when asked, or were named and did not say no."""
    if speaker == owner:
        was_asked = _is_named(owner, before, attendees) or _asks_anyone(before, attendees)
        agrees = _YES.match(here) and not _NO.search(here) and not _ASKS.search(here)
        return bool(_OWN_PROMISE.search(here) or (was_asked and agrees))
    reply = next((words(each.text[:NEARBY_CHARACTERS]) for each in replies if each.speaker == owner), "")
    if _NO.search(reply):
        return False
    if _is_named(owner, here, attendees):
        return True
    return _asks_anyone(here, attendees) and bool(_YES.match(reply) or _OWN_PROMISE.search(reply))


def _asks_anyone(text: str, attendees: Sequence[str]) -> bool:
    return bool(_ASKS.search(text)) and not any(_is_named(each, text, attendees) for each in attendees)


def _is_named(person: str, text: str, attendees: Sequence[str]) -> bool:
    """By the full name, or by a given name that is nobody else's."""
    for longer in (each for each in attendees if says(each, person) and words(each) != words(person)):
        text = text.replace(words(longer), " ")
    is_chinese = re.fullmatch(f"[{HAN}]{{3}}", person)
    given = person[1:] if is_chinese else re.split("[ (（]", person.partition(", ")[2] or person)[0]
    is_telling = given.casefold() not in _EVERYDAY_WORDS and attendee(given, attendees) == person
    return says(text, person) or (is_telling and says(text, given))
