"""Renders a chat template. Run as a script, it does so for the server, within limits of its own.

As a script it reads one JSON request on each line, and answers with [text, null] or [null, why].
"""

import json
import resource
import sys
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

MEMORY_BYTES = 2**30
MAX_CHARACTERS = 2**24


def render(arguments: Mapping[str, Any]) -> str:
    """In transformers' sandbox, as `apply_chat_template` does."""
    from transformers.utils.chat_template_utils import render_jinja_template

    text = render_jinja_template(**arguments)[0][0]
    if len(text) > MAX_CHARACTERS:
        raise ValueError(f"it gives more than {MAX_CHARACTERS} characters")
    return str(text)


def explain(error: BaseException) -> str:
    return str(error)[:300] or type(error).__name__


def _serve() -> None:
    sys.modules["torch"] = None  # type: ignore[assignment]  # Seconds to import, and not needed.
    render({"conversations": [[{}]], "chat_template": ""})
    with suppress(ValueError):  # macOS has no such limit.
        resource.setrlimit(resource.RLIMIT_DATA, (MEMORY_BYTES, MEMORY_BYTES))
    print("ready", flush=True)
    for line in sys.stdin.buffer:
        # The server kills a slow render. This ends one whose server has died.
        used = resource.getrusage(resource.RUSAGE_SELF)
        seconds = int(used.ru_utime + used.ru_stime) + 30
        resource.setrlimit(
            resource.RLIMIT_CPU, (seconds, resource.getrlimit(resource.RLIMIT_CPU)[1])
        )
        try:
            answer = [render(json.loads(line)), None]
        except Exception as error:
            answer = [None, explain(error)]
        print(json.dumps(answer), flush=True)


if __name__ == "__main__":
    _serve()
