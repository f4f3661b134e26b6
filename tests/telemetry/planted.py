"""Invented personal data and keys, to plant and then to look for."""

import json

EMAIL = "bob.li@example.test"
PHONE = "13812345678"
CARD = "4111 1111 1111 1111"
RESIDENT_ID = "11010519491231002X"
SSN = "078-05-1120"
KEY = "sk-proj-" + "Zx9" * 10
PLANTED = [EMAIL, PHONE, CARD, RESIDENT_ID, SSN, KEY]
TEXT = f"邮箱{EMAIL}电话{PHONE}卡{CARD}身份证{RESIDENT_ID}谢谢, SSN {SSN}, {KEY}"
MASKED = "邮箱[email]电话[phone]卡[card]身份证[id]谢谢, SSN [id], [secret]"


def leaks(text):
    text = text if isinstance(text, str) else json.dumps(text)
    return [each for each in PLANTED if each in text]
