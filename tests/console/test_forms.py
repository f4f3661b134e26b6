"""Forms made from schemas, and how values read."""

from dataclasses import replace
from datetime import UTC, datetime

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.console import desk
from waypost import Request
from waypost.plain import dumps, loads
from waypost.server.console import forms, text
from waypost.server.console.forms import Filled, Mistakes

SCHEMA = {
    "properties": {
        "amount": {"type": "number"},
        "note": {"type": "string"},
        "urgent": {"type": "boolean", "default": False},
        "to": {"anyOf": [{"$ref": "#/$defs/To"}, {"type": "null"}]},
        "items": {"type": "array"},
    },
    "required": ["amount"],
    "$defs": {"To": {"enum": ["card", "credit"]}},
}
ASKED = Request(
    "r", "run", "approval", None, "refund", {"amount": 100}, "", None, "w", "ann", "call", datetime.now(UTC),
    schema=SCHEMA,
)  # fmt: skip


ORDER = replace(ASKED, args=desk.ORDER["args"], schema=desk.order.parameters.schema)
QUESTION = replace(ASKED, kind="question", about="interrupt", args="Send it?", schema=None)


def as_sent(fields):
    """What a browser sends if nothing is touched."""
    sent = {}
    for field in fields:
        if field.kind == "list":
            sent |= {f"{field.id}:list": ""} | {f"{part.id}:item": "" for part in field.parts}
        is_nested = field.kind in ("group", "list")
        sent |= as_sent(field.parts) if is_nested else {field.id: field.text.replace("\n", "\r\n")}
    return sent


def mistakes(request, sent):
    with pytest.raises(Mistakes) as raised:
        Filled(request, sent)
    return raised.value.at


@pytest.mark.parametrize("unseen", "\u202e\u200b\u2066\u00a0\r\x00\u3164\ufe0f\U000e0041")
def test_an_invisible_character_shows_as_its_code(unseen):
    assert text.exact(f"a{unseen}<") == f'a<mark class="unseen">U+{ord(unseen):04X}</mark>&lt;'
    assert unseen not in text.exact([f"a{unseen}"])
    assert text.exact("退款，\u3000café ¥5\n") == "退款，\u3000café ¥5\n"


@pytest.mark.parametrize("note", ["007", " a ", "\nb\n", "c\r\nd", "e\u202e", "", None, "多行\n文字"])
def test_a_field_that_was_not_touched_comes_back_exactly(note):
    request = replace(ASKED, args={"amount": 100.0, "note": note, "items": [1, "二"], "extra": 2**60})
    sent = as_sent(forms.fields_of(request))
    assert repr(Filled(request, sent).value) == repr(request.args)


def test_fields_take_their_types_from_the_schema():
    assert [field.kind for field in forms.fields_of(ASKED)] == ["number", "line", "choice", "choice", "list"]
    sent = {"f0": " １２．５ ", "f1": "42", "f2": "true", "f3": '"credit"', "f4:list": "", "f4.0:item": "", "f4.0": "1"}
    assert Filled(ASKED, sent).value == {
        "amount": 12.5,
        "note": "42",
        "urgent": True,
        "to": "credit",
        "items": [1],
    }
    for wrong in ("1,5", "nan", "1e999", "10²", "1_0", "$5"):
        assert "must be a number" in mistakes(ASKED, {"f0": wrong})["f0"]


LEAVES = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | st.text()
VALUES = st.recursive(LEAVES, lambda part: st.lists(part) | st.dictionaries(st.text(max_size=3), part), max_leaves=12)


@settings(max_examples=100, deadline=None, database=None)
@given(
    st.dictionaries(st.sampled_from(["amount", "items", "to", "ship_to", "x"]), VALUES), st.sampled_from([ASKED, ORDER])
)
def test_any_arguments_come_back_as_they_were_from_an_untouched_form(args, request):
    request = replace(request, args=args, schema={**request.schema, "required": [], "$defs": optional(request.schema)})
    assert Filled(request, as_sent(forms.fields_of(request))).value == args


def optional(schema):
    return {name: {**shape, "required": []} for name, shape in schema["$defs"].items()}


def test_items_are_added_removed_and_reordered_and_a_problem_finds_its_field():
    sent = {"f0:list": "", "f0.7:item": "", "f0.7.0": "shade", "f0.7.1": "0", "f0.1:item": "", "f1.1": "3"}
    filled = Filled(ORDER, sent)
    assert filled.value == {
        "items": [{"sku": "shade", "quantity": 0}, {"sku": "bulb", "quantity": 2}],
        "ship_to": {"city": "杭州", "floor": 3},
    }
    problems = [(("items", 0, "quantity"), "too few"), (("ship_to", "floor", "int"), "too high"), (("other",), "?")]
    assert filled.place(problems) == {"f0.7.1": "too few", "f1.1": "too high", "": "?"}
    assert mistakes(ORDER, sent | {"f0.7.0": "", "f1.0": " "}).keys() == {"f0.7.0", "f1.0"}


def test_a_type_that_holds_itself_and_a_huge_list_are_edited_as_json():
    node = {"type": "object", "properties": {"name": {"type": "string"}, "next": {"$ref": "#/$defs/Node"}}}
    schema = {"properties": {"first": {"$ref": "#/$defs/Node"}}, "$defs": {"Node": node}}
    first, many = forms.fields_of(replace(ASKED, args={"many": [*range(1000)]}, schema=schema))
    assert [part.kind for part in (first, *first.parts, many)] == ["group", "line", "json", "json"]


@pytest.mark.parametrize(
    ("change", "sent", "value"),
    [
        ({}, {"f0": "false"}, False),
        ({}, {"f0": " True "}, True),
        ({}, {"f0": "12"}, "12"),
        ({}, {"f0": '{"ok": 12}', "is_json": "on"}, {"ok": 12}),
        ({"schema": {"type": "boolean"}}, {"f0": "false"}, False),
        ({"schema": {"type": "string"}}, {"f0": "false"}, "false"),
        ({"about": "question"}, {"f0": "false"}, "false"),
    ],
)
def test_an_answer_has_the_type_that_its_question_wants_and_is_never_blank(change, sent, value):
    request = replace(QUESTION, **change)
    assert repr(Filled(request, sent).value) == repr(value)
    for blank in ("", " \r\n", "\u3000"):
        assert mistakes(request, sent | {"f0": blank}) == {"f0": "This cannot be left blank."}


def test_a_number_keeps_every_digit_on_the_page_and_from_the_form():
    digits = "0.12345678901234567890123"
    request = replace(ASKED, args=loads(f'{{"amount": {digits}, "items": [{digits}]}}'))
    assert (text.exact(request.args["amount"]), text.exact(request.args["items"])) == (digits, f"[{digits}]")
    assert dumps(Filled(request, {"f0": f"+{digits[1:]}4"}).value) == f'{{"amount":{digits}4,"items":[{digits}]}}'


def test_a_new_item_of_a_list_with_no_schema_is_shaped_like_the_last():
    request = replace(ASKED, args={"amount": 1, "items": [{"sku": "007", "count": 1}]})
    added = {"f4.1:item": "", "f4.1.0": "008", "f4.1.1": "2"}
    assert Filled(request, as_sent(forms.fields_of(request)) | added).value["items"][1] == {"sku": "008", "count": 2}
