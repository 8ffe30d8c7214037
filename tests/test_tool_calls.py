import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from doraserve.api.openai.tools import CallParser

ADD, NOW = ("add", {"a": 1, "note": "é</tool_call>"}), ("now", {})


def hermes(name, arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


def llama(name, arguments):
    return json.dumps({"name": name, "parameters": arguments})


CASES = [
    (f"Let me see.\n{hermes(*ADD)}\n{hermes(*NOW)}", "Let me see.", [ADD, NOW]),
    (f"{hermes(*NOW)}\n", "", [NOW]),
    (hermes(*NOW).removesuffix("</tool_call>"), "", [NOW]),
    (llama(*ADD), "", [ADD]),
    (f" {llama(*ADD)}; {llama(*NOW)}", "", [ADD, NOW]),
    (f"[{llama(*NOW)}, {llama(*NOW)}]", "", [NOW, NOW]),
    *(
        (text, text, [])
        for text in (
            "a < b, and <tool is no tag ",
            '{"answer": 42} is JSON',
            "[1, 2]",
            f"It would be {llama(*NOW)}",
            hermes("unknown", {}),
            '<tool_call>\n{"name": "add", "argu',
        )
    ),
]


@pytest.mark.parametrize(("text", "content", "calls"), CASES)
@given(st.integers(1, 200))
def test_calls_are_found_however_the_text_is_cut(text, content, calls, size):
    parser = CallParser({"add", "now"}, parallel=True)
    pieces = [parser.push(text[i : i + size], False) for i in range(0, len(text), size)]
    pieces.append(parser.push("", True))
    functions = [call["function"] for piece in pieces for call in piece.calls]
    assert "".join(piece.content for piece in pieces) == content
    assert [(each["name"], json.loads(each["arguments"])) for each in functions] == calls


def test_without_parallel_calls_only_the_first_is_given():
    parsed = CallParser({"add", "now"}, parallel=False).push(hermes(*NOW) + hermes(*ADD), True)
    assert [call["function"]["name"] for call in parsed.calls] == ["now"]
