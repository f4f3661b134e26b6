import pytest
from langchain_core.messages import AIMessage, HumanMessage

from waypost.models import tokens
from waypost.models.text import ThinkFilter, answer_text, find_json
from waypost.models.tokens import count_message, count_messages, count_text


@pytest.mark.parametrize(
    "text",
    [
        '<think>Perhaps {"a": 2, "and": "much more"}?</think>\n{"a": 1}',
        'Perhaps {"a": 2, "and": "more"}?</think>{"a": 1}',
        'Well. <think>{"a": 2, "and": "more"}</think> {"a": 1}',
        'Not {"a": 2, "b": 3}, but:\r\n```json\r\n{"a": 1}\r\n```\r\nAnything else?',
        'See [1]: {"a": 1}, as in {this}.',
        '\ufeff结果是：{"a": 1}。',
    ],
)
def test_the_real_json_is_found(text):
    assert find_json(text) == {"a": 1}


def test_tags_and_fences_inside_json_are_data():
    assert find_json('```\n{"a": "<think>x</think> ```"}\n```') == {"a": "<think>x</think> ```"}


@pytest.mark.parametrize(
    "text",
    [
        "",
        "No.",
        '<think>{"a": 1}',
        '{"outer": {"a": 1}, "b": "cu',
        '{"a": NaN}',
        "[" * 100_000,
        "{x} " * 50_000,
    ],
    ids=lambda text: text[:12],
)
def test_missing_or_partial_json_is_an_error(text):
    with pytest.raises(ValueError, match="not valid JSON"):
        find_json(text)


@pytest.mark.parametrize(
    ("text", "answer"),
    [
        ("\n<think>a</think> <think>b</think>\nHi <b>", "Hi <b>"),
        ("<think>never closed", ""),
        ("Use the <think> tag, then </think>.", "Use the <think> tag, then </think>."),
        ("<thin ice>", "<thin ice>"),
    ],
)
def test_thinking_is_dropped_however_the_text_is_split(text, answer):
    assert answer_text(AIMessage(text)) == answer
    for size in range(1, len(text)):
        heard = ThinkFilter()
        assert "".join(heard.feed(text[at : at + size]) for at in range(0, len(text), size)) == answer


def test_chinese_and_json_count_for_more_than_english_of_the_same_length():
    english, chinese, data = (
        "Please send the parcel back. ",
        "请把这个包裹退回去，谢谢。",
        '{"id":"1042","n":[3,4]}',
    )
    density = [count_text(text * 50) / len(text * 50) for text in (english, data, chinese)]
    assert 0.2 < density[0] < 0.3 < 0.45 < density[1] < 0.8 < density[2] < 1.2
    assert count_text("\ud800") > count_text("") == 0


def test_an_image_counts_a_flat_amount_and_a_call_counts_its_arguments():
    image = {"type": "image_url", "image_url": {"url": "data:image/png;base64," + "A" * 1_000_000}}
    assert 1000 < count_message(HumanMessage([image, "What is it?"])) < 2000
    assert count_message(AIMessage("", tool_calls=[{"name": "a", "args": {"b": "字" * 500}, "id": "1"}])) > 500


def test_a_remembered_count_goes_with_its_message():
    for size in range(1, 50):
        message = HumanMessage("字" * size)
        assert count_messages([message, message]) == 2 * count_message(message)
        key = id(message)
        del message
        assert key not in tokens._counts
