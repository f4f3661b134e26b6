import json
import random
import re
import uuid
from dataclasses import dataclass

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.telemetry.planted import EMAIL, KEY, MASKED, PHONE, PLANTED, TEXT, leaks
from waypost.telemetry.masking import mask, mask_data, mask_secrets

FOUND = {
    "email": [
        EMAIL,
        "o'brien+tag@mail.example.co.uk",
        "josé@example.es",
        "13812345678@qq.com",
        "a%40example.com",
    ],
    "phone": [
        *(PHONE, "138 1234 5678", "138-1234-5678", "+86 138 1234 5678", "+8613812345678", "008613812345678"),
        *(
            "010-62345678",
            "(0755) 2345 6789",
            "(415) 555-2671",
            "415-555-2671",
            "415.555.2671",
            "1-800-555-0199",
        ),
        *("+1 (415) 555-2671", "+14155552671", "+44 20 7946 0958", "020 7946 0958", "07700 900123"),
        *("+49 30 901820", "+852 9123 4567", "06 12 34 56 78"),
    ],
    "card": [
        *("4111111111111111", "4111 1111 1111 1111", "5555-5555-5555-4444", "3782 822463 10005"),
        *("378282246310005", "6200000000000005", "6205 5000 0000 0000 004", "6205500000000000004"),
    ],
    "id": ["11010519491231002X", "110105 19491231 002x", "440304199003071234", "078-05-1120", "078 05 1120"],
    "secret": [
        *(
            KEY,
            "sk-ant-api03-" + "aB3_" * 9,
            "lsv2_pt_" + "a1" * 16,
            "ghp_" + "aB3" * 12,
            "AKIA" + "AB12" * 4,
        ),
        *("AIza" + "aB3-x" * 7, "sk_live_" + "aB3" * 8, "eyJhbGciOiJIUzI1NiJ9.eyJzdWIiOiIxIn0.c2lnbmF0dXJl"),
        "-----BEGIN RSA PRIVATE KEY-----\nMIIEow+/\nIBAAK=\n-----END RSA PRIVATE KEY-----",
    ],
}
AROUND = st.text("019 -+(.@%:=/\\nuaX\"'\n１电话\ud800")
CASES = [(kind, value) for kind, values in FOUND.items() for value in values]


def full_width(text):
    return "".join(chr(ord(each) + 0xFEE0) if "!" <= each <= "~" else each for each in text)


@pytest.mark.parametrize(("kind", "value"), CASES)
def test_it_is_masked_in_english_in_chinese_at_full_width_and_in_json(kind, value):
    assert mask(value) == f"[{kind}]"
    assert mask(f"Use {value}, please.") == f"Use [{kind}], please."
    assert mask(f"请用{value}谢谢") == f"请用[{kind}]谢谢"
    assert mask(f"请用：{full_width(value)}，谢谢！") == f"请用：[{kind}]，谢谢！"
    if value.isascii():
        for text in (f"请用{value}谢谢", f"Use\n{value}\nplease"):
            assert json.loads(mask(json.dumps(text))) == mask(text)


@pytest.mark.parametrize(
    ("text", "masked"),
    [
        ("4111 1111 1111 1111 12/27 123", "[card] 12/27 123"),
        ("in 2024 4111 1111 1111 1111", "in 2024 [card]"),
        ("13812345678 13912345678,13712345678", "[phone] [phone],[phone]"),
        ("1.13812345678 is a fraction", "1.13812345678 is a fraction"),
        ("tel13812345678 user_13812345678", "tel[phone] user_[phone]"),
        ("13812345678call me", "[phone]call me"),
        ("My phone number is 4155552671.", "My phone number is [phone]."),
        ("电话：62345678", "电话：[phone]"),
        ("下单13812345678", "下单[phone]"),
        ("SSN: 078051120", "SSN: [id]"),
        ("身份证号110105491231002", "身份证号[id]"),
        ("GET /find?q=%E6%89%BE13812345678&to=%2B14155552671", "GET /find?q=%E6%89%BE[phone]&to=[phone]"),
        ("postgresql://app:p@ss:w0rd@db.internal/shop", "postgresql://app:[secret]@db.internal/shop"),
        ("redis://:hunter2@cache:6379/0", "redis://:[secret]@cache:6379/0"),
        ("Authorization: Bearer abc123.def456", "Authorization: Bearer [secret]"),
        ("{'Authorization': 'Basic YW5uOnB3'}", "{'Authorization': 'Basic [secret]'}"),
        ("https://x.test/v1?key=a1b2c3d4e5&page=2", "https://x.test/v1?key=[secret]&page=2"),
        ('{"api_key": "two words", "n": 1}', '{"api_key": "[secret]", "n": 1}'),
        ("host=db password=swordfish user=app", "host=db password=[secret] user=app"),
        ("my password is hunter2 ok", "my password is [secret] ok"),
        ("密码是abc123，别告诉别人", "密码是[secret]，别告诉别人"),
    ],
)
def test_only_the_personal_part_goes(text, masked):
    assert mask(text) == masked
    assert mask(masked) == masked


@pytest.mark.parametrize(
    "text",
    [
        *("Order #W2378156, item 4983901480, credit_card_9513926", "112-1234567-1234567", "ORD-13812345678"),
        *(
            "订单号13812345678",
            "订单202401151234567890",
            "order 4111111111111111",
            "4111111111111112",
            "SF1381234567890",
        ),
        *("$1,299.99", "¥13812345678", "13812345678.50", "+1234567.89", "1 299 000", "0.4111111111111111"),
        *("2024-01-15", "2024-01-15 10:30:00+08:00", "2024年1月15日", "01-15-2024 1030", "20240115103000"),
        *("1705314600", "1705314600123", "1705314600123456", "1705314600.123456", "192.168.100.1000"),
        *(
            "phone: 2024-01-15",
            "run 4111111111111111",
            "See `waypost show 4111111111111111`.",
            "13812345678abcde",
        ),
        *("41111111-1111-4111-8111-111111111111", "pkg@1.2.3", "logo@2x.png", "@ann", "v1.138.1234"),
        *(
            "task-management-system-overview",
            "sk-learn-compatible",
            "http://localhost:8000/a",
            "max_tokens=1000000",
        ),
        *("My password is wrong.", "I forgot my password: can you help?", "Unexpected token: else"),
        *("the bearer of bad news", "the bearer certificate", "The secret is love.", "password=None"),
    ],
)
def test_what_is_not_personal_is_left_alone(text):
    assert mask(text) == text


def test_random_ids_are_left_alone():
    dice = random.Random(1)
    ids = [f"{dice.getrandbits(64):016x} {uuid.UUID(int=dice.getrandbits(128))}" for _ in range(10_000)]
    text = "\n".join(f"Run {each}" for each in ids)
    assert mask(text) == text


def test_in_a_shops_database_the_emails_go_and_nothing_else(shared_data):
    text = (shared_data / "retail" / "db.json").read_text(encoding="utf-8")
    expected, emails = re.subn(r'(?<="email": ")[^"]+', "[email]", text)
    assert emails == 500
    assert mask(text).splitlines() == expected.splitlines()


def test_mask_secrets_keeps_personal_data_and_knows_the_environments_keys(monkeypatch):
    monkeypatch.setenv("SHOP_API_KEY", "plain-0123-value")
    monkeypatch.setenv("DB_PASSWORD", "postgres")
    text = f"postgres refused plain-0123-value and {KEY} for {EMAIL}"
    assert mask_secrets(text) == f"postgres refused [secret] and [secret] for {EMAIL}"
    assert mask_data(["plain-0123-value"]) == ["[secret]"]


def test_nested_data_is_masked_with_its_keys_and_numbers():
    @dataclass
    class Note:
        text: str

    data = {
        EMAIL: (Note(TEXT), {int(PHONE)}, 4111111111111111, float(PHONE), TEXT.encode()),
        "eve@example.test": {"phone": 4155552671, "Password": "x", "order_id": int(PHONE), "input_tokens": 7},
        "kept": [1705314600, 12.5, True, None, float("inf")],
    }
    assert mask_data(data) == {
        "[email]": [{"text": MASKED}, ["[phone]"], "[card]", "[phone]", f"[{len(TEXT.encode())} bytes]"],
        "[email] 2": {"phone": "[phone]", "Password": "[secret]", "order_id": int(PHONE), "input_tokens": 7},
        "kept": data["kept"],
    }
    assert data[EMAIL][0].text == TEXT


def test_depth_and_circles_are_no_way_past():
    deep = circle = [EMAIL]
    circle.append(circle)
    for _ in range(5000):
        deep = {"in": deep}
    masked = mask_data(deep)
    for _ in range(5000):
        masked = masked["in"]
    assert masked == ["[email]", "[circular]"]


@pytest.mark.parametrize(
    "unit",
    ["a", "1", "1 ", "+(1", "a@", "@a.", "a.", "://a:", "eyJ", "eyJ-", "sk-", 'token="', "pwd=", "\\n", "１"],
)
def test_huge_repetitive_text_is_got_through(unit):
    """At this size a quadratic pattern would take minutes, and meet the suite's time-out."""
    assert not leaks(mask(f"{unit * (100_000 // len(unit))} ; {TEXT}"))


@settings(max_examples=150, deadline=None, database=None)
@given(AROUND, st.sampled_from(PLANTED), AROUND)
def test_no_text_around_it_hides_a_value(before, value, after):
    assert value not in mask(f"{before}\n。{value}。{after}")


def test_what_a_client_adds_to_each_request_is_masked_under_any_name():
    options = {"default_query": {"key": "plainvalue"}, "model": "plainvalue"}
    assert mask_data(options) == {"default_query": {"key": "[secret]"}, "model": "plainvalue"}
