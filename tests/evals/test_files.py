from textwrap import indent

import pytest

from waypost import InvalidInput
from waypost.evals import Case, append_case, load_cases
from waypost.evals.values import fits, holds
from waypost.plain import LongFloat

GOOD = "- name: a\n  input: hi\n  expect: {contains: x}\n"


def load(tmp_path, text, name="cases.yaml"):
    (tmp_path / name).write_bytes(text.encode())
    return load_cases(tmp_path / name)


@pytest.mark.parametrize("typed", ["no", "1.10", "007", "2024-01-02", "12:30", "1_000", "true", "0x1F", "花生"])
def test_yaml_text_stays_as_it_was_typed(tmp_path, typed):
    text = "- name: X\n  user: X\n  input: X\n"
    text += "  expect:\n    contains: X\n    calls: [{tool: t, args: {id: X}}]\n"
    (case,) = load(tmp_path, "\ufeff" + text.replace("X", typed).replace("\n", "\r\n"))
    assert (case.name, case.user, case.input, *case.expect.contains) == (typed,) * 4
    assert fits(case.expect.calls[0].args, {"id": typed})


def test_yaml_numbers_are_numbers_in_data_and_defaults_apply(tmp_path):
    text = "defaults: {tools: {t: {result: [19.90, 007, 12e45, no, true]}}}\ncases:\n" + GOOD
    assert load(tmp_path, text)[0].tools["t"][0].result == [19.9, "007", "12e45", "no", True]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("# nothing\n", "no cases"),
        ("- {name: a, input: hi}", "checks nothing"),
        ("- {name: a, input: hi, expect: {contains: []}}", "checks nothing"),
        ("- {name: a, input: hi, expect: {calls: [], others: any}}", "checks nothing"),
        ("- {name: a, input: hi, expect: {contains: ''}}", "is empty"),
        (GOOD + "- {name: b, input: hi, expect: {contain: x}}", "line 4.*Did you mean contains"),
        ("- {name: a, input: hi, expect: {contains: x, answer: }}", "answer has no value"),
        ("- {name: a, input: hi, expect: {contains: x, contains: y}}", "given twice"),
        (GOOD.replace("hi", "Refund #W1042"), "drops #W1042"),
        (GOOD + "  context: {plan: 1.10}", "text or a number"),
        (GOOD.replace("hi", "!!python/name:os.getcwd ''"), "tag .* is not allowed"),
        (GOOD + GOOD, "2 cases are named"),
        ("&a [*a]", "recursive"),
        ("[" * 60 + "]" * 60, "levels"),
        (GOOD + "  <<: text", "line 4: .*merging"),
        (GOOD.replace("name: ", "name:\xa0"), "line 1: a no-break"),
        ("- name: [", "not valid YAML"),
        (GOOD + "  tools: {t: {result: {note: Sorry, sold out}}}", "line 4: .*'sold out'.*comma"),
        (GOOD.replace("x}", "[$1,200]}"), r"line 3: .*\$1,200.*quotes"),
        (GOOD + "  roles: admin, clerk", r"roles: .*\[admin, clerk\]"),
        (GOOD.replace("contains: x", r'matches: "\bpaid\b"'), "backspace"),
        (GOOD.replace("contains: x", "matches: 'a{99999999999}'"), "not a regular expression"),
    ],
)
def test_a_case_that_could_mislead_is_refused(tmp_path, text, cause):
    with pytest.raises(InvalidInput, match=cause):
        load(tmp_path, text)


def test_a_merge_yields_to_the_keys_beside_it(tmp_path):
    text = "- &first {name: a, input: hi, context: {1: x, null: y}, expect: {contains: x}}\n- {<<: *first, name: b}\n"
    second = load(tmp_path, text)[1]
    assert (second.name, second.input, second.context) == ("b", "hi", {"1": "x", "null": "y"})


def test_aliases_count_at_their_full_size(tmp_path, monkeypatch):
    monkeypatch.setattr("waypost.evals.yaml_text.MAX_VALUES", 1000)
    with pytest.raises(InvalidInput, match="1,000 values"):
        load(tmp_path, "- &a0 x\n" + "".join(f"- &a{n + 1} [*a{n}, *a{n}]\n" for n in range(40)))


def test_a_broken_json_line_is_named(tmp_path):
    line = '{"name": "a", "input": "hi", "expect": {"contains": "x"}}\n'
    with pytest.raises(InvalidInput, match=r"line 3.*no key 'expct'"):
        load(tmp_path, f"{line}\n{line.replace('expect', 'expct')}", "cases.jsonl")


@pytest.mark.parametrize(
    "before",
    [
        "",
        "# mine\n" + GOOD.rstrip(),
        "cases:\n" + GOOD,
        "cases:\n" + indent(GOOD, "  "),
        "\ufeff" + GOOD.replace("\n", "\r\n"),
    ],
)
def test_appending_keeps_what_was_there(tmp_path, before):
    path = tmp_path / "cases.yaml"
    path.write_bytes(before.encode())
    case = Case(name="b", input="Order #1: no", context={"plan": "1.10", "n": 2}, expect={"answer": "007"})
    append_case(path, case)
    assert path.read_bytes().startswith(before.encode())
    assert load_cases(path)[-1] == case


@pytest.mark.parametrize(
    "value", [1e-7, 1e22, LongFloat("0.12345678901234567890123"), "a\x85b", "a\u2028b", "a\n\n  b\n", "1,000"]
)
def test_an_appended_case_reads_back_the_same(tmp_path, value):
    (path := tmp_path / "cases.yaml").write_text("cases:\n" + indent(GOOD, "  "))
    append_case(path, case := Case(name="b", input="hi", context={"v": value}, expect={"contains": "x"}))
    assert load_cases(path)[-1] == case


def test_a_file_in_utf_16_is_read_and_left_as_it_is(tmp_path):
    (path := tmp_path / "cases.yaml").write_text(GOOD, encoding="utf-16")
    with pytest.raises(InvalidInput, match="only to a UTF-8 file"):
        append_case(path, Case(name="b", input="hi", expect={"contains": "x"}))
    assert [case.name for case in load_cases(path)] == ["a"]


def test_an_emoji_that_was_escaped_as_in_json_is_that_emoji(tmp_path):
    assert load(tmp_path, GOOD.replace("hi", r'"\ud83d\ude00"'))[0].input == "😀"


@pytest.mark.parametrize(
    ("text", "part", "found"),
    [
        ("Paid $60.00.", "60", True),
        ("Paid 19.90", "19.9", True),
        ("已退款６０元", "60", True),
        ("It’s DONE", "it's done", True),
        ("Paid 160", "60", False),
        ("Paid 60.50", "60", False),
        ("Paid 1,600", "600", False),
        ("订单1042，100元已退", "1042", True),
        ("订单1042，100元已退", "100", True),
        ("Paid $1,200.00", "1200", True),
        ("Paid 1200", "1,200", True),
        ("Paid 1,200,000", "1200", False),
        ("已退款 60 元", "退款60元", True),
        ("已退款60元", "退款 60 元", True),
        ("已退款 1 60 元", "160元", False),
        ("Version 1.2.30", "1.2.3", False),
    ],
)
def test_contains_ignores_spelling_but_not_the_size_of_a_number(text, part, found):
    assert holds(text, part) is found
