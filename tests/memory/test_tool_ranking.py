import json

from waypost.tools.ranking import ToolIndex


def spec(name, description="", **properties):
    parameters = {"type": "object", "properties": properties}
    return {
        "type": "function",
        "function": {"name": name, "description": description, "parameters": parameters},
    }


def test_the_right_tool_of_589_is_among_the_best_ten(shared_data):
    functions, cases = {}, []
    for part in ("simple_python", "multiple"):
        questions, answers = (
            map(json.loads, (shared_data / "bfcl" / name).read_text().splitlines())
            for name in (f"{part}.jsonl", f"{part}.answers.jsonl")
        )
        for question, answer in zip(questions, answers, strict=True):
            for function in question["function"]:
                functions.setdefault(function["name"], function)
            cases.append((question["question"][0][-1]["content"], next(iter(answer["ground_truth"][0]))))
    index = ToolIndex([{"function": {**each, "name": name.replace(".", "_")}} for name, each in functions.items()])

    found = sum(name.replace(".", "_") in index.best(query, 10) for query, name in cases)

    print(f"{found} of {len(cases)}")
    assert (len(functions), len(cases)) == (589, 600)
    assert found / len(cases) >= 0.96


def test_success_orders_equals_but_does_not_hide_the_only_match():
    index = ToolIndex([spec("weather_x", "Weather"), spec("weather_y", "Weather"), spec("refund", "Pay back")])

    assert index.best("weather", 2) == ["weather_x", "weather_y"]
    assert index.best("weather", 2, {"weather_x": 0.5}) == ["weather_y", "weather_x"]
    assert index.best("refund me", 1, {"refund": 0.0}) == ["refund"]


def test_tools_are_found_in_chinese_by_camel_case_and_by_their_parameters():
    unit = {"anyOf": [{"enum": ["celsius"]}]}
    index = ToolIndex([spec("a"), spec("b", "查询订单状态"), spec("sendInvoice"), spec("d", unit=unit)])

    assert index.best("我的订单到哪了", 1) == ["b"]
    assert index.best("the invoices", 1) == ["sendInvoice"]
    assert index.best("in Celsius", 1) == ["d"]
    assert index.best("nothing alike", 2) == ["a", "b"]
