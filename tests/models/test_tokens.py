"""The token estimate, against real tokenizers. With -s it prints the figures in docs/measurements.md."""

import json

import pytest
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

from waypost.models.tokens import count_text


def samples(data):
    talks = json.loads((data / "locomo/locomo-first-half.json").read_bytes())
    sessions = [each for talk in talks for each in talk["conversation"].values() if isinstance(each, list)]
    orders = list(json.loads((data / "retail/db.json").read_bytes())["orders"].values())[:300]
    people = json.loads((data / "chinese-chat/memory_bank_cn.json").read_bytes()).values()
    exchanges = [each for person in people for day in person["history"].values() for each in day]
    return {
        "English": [turn["text"] for session in sessions for turn in session],
        "JSON": [json.dumps(order, separators=(",", ":")) for order in orders],
        "Chinese": [each[side] for each in exchanges for side in ("query", "response")],
    }


@pytest.mark.parametrize(
    ("name", "chinese"),
    [("HuggingFaceTB/SmolLM2-135M-Instruct", (0.5, 1)), ("FacebookAI/xlm-roberta-base", (1, 1.7))],
)
def test_the_estimate_is_near_real_counts_and_between_them_for_chinese(shared_data, name, chinese):
    tokenizer = Tokenizer.from_file(hf_hub_download(name, "tokenizer.json"))
    for kind, texts in samples(shared_data).items():
        real = sum(len(tokenizer.encode(text, add_special_tokens=False)) for text in texts)
        ratio = sum(map(count_text, texts)) / real
        print(f"{name}, {kind}: {ratio:.2f}")
        low, high = chinese if kind == "Chinese" else (0.8, 1.2)
        assert low < ratio < high
