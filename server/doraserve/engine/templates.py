"""Chat templates. The base's is trusted; an adapter's runs in a process that can be killed."""

import asyncio
import json
import sys
from asyncio.subprocess import DEVNULL, PIPE, Process
from contextlib import suppress
from typing import Any
from weakref import WeakValueDictionary

from doraserve.engine import render
from doraserve.engine.request import Request
from doraserve.errors import InvalidRequestError
from doraserve.model.tokenizer import Tokenizer

SECONDS = 2.0
PROCESSES = 4
RESERVED = {"messages", "conversations", "chat_template", "tools", "return_assistant_tokens_mask"}


class Templates:
    def __init__(self, base: Tokenizer) -> None:
        self._trusted = set(base.chat_templates.values())
        self._idle: list[Process] = []
        self._processes = asyncio.Semaphore(PROCESSES)
        # One render of each template at a time, so that a slow one cannot take every process.
        self._turns: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()

    async def render(self, tokenizer: Tokenizer, request: Request) -> str:
        template = tokenizer.chat_template(with_tools=bool(request.tools))
        options = request.chat_template_kwargs or {}
        if not template:
            raise InvalidRequestError("this model has no chat template; send a prompt", "messages")
        # A call that a schema enforces is well formed even if the model was not shown the tools.
        if request.tools and "tools" not in template and request.json_schema is None:
            raise InvalidRequestError("this model's chat template takes no tools", "tools")
        if reserved := RESERVED & options.keys():
            raise InvalidRequestError(
                f"chat_template_kwargs cannot set {min(reserved)}", "chat_template_kwargs"
            )
        arguments = {
            **tokenizer.special_tokens,
            "add_generation_prompt": not options.get("continue_final_message"),
            **options,
            "conversations": [request.messages],
            "chat_template": template,
            "tools": request.tools or None,
        }
        try:
            if template in self._trusted:
                return await asyncio.to_thread(render.render, arguments)
            async with self._turns.setdefault(template, asyncio.Lock()), self._processes:
                return await self._render_apart(arguments)
        except Exception as error:  # A template can raise anything.
            raise InvalidRequestError(
                f"the chat template fails on these messages: {render.explain(error)}", "messages"
            ) from error

    async def close(self) -> None:
        while self._idle:
            await _end(self._idle.pop())

    async def _render_apart(self, arguments: dict[str, Any]) -> str:
        process = self._idle.pop() if self._idle else None
        is_new = process is None or process.returncode is not None
        if process is None or is_new:
            process = await asyncio.create_subprocess_exec(
                *(sys.executable, "-P", render.__file__),
                stdin=PIPE,
                stdout=PIPE,
                stderr=DEVNULL,
                limit=12 * render.MAX_CHARACTERS + 100,  # JSON may spend 12 bytes on a character.
                start_new_session=True,
            )
        try:
            assert process.stdin and process.stdout
            if is_new:
                await process.stdout.readline()
            async with asyncio.timeout(SECONDS):
                process.stdin.write(json.dumps(arguments).encode() + b"\n")
                text, why = json.loads(await process.stdout.readline() or '[null, "it crashed"]')
        except BaseException as error:
            await _end(process)
            if isinstance(error, TimeoutError):
                raise ValueError(f"it takes more than {SECONDS:g} s") from error
            raise
        self._idle.append(process)
        if text is None:
            raise ValueError(why)
        return str(text)


async def _end(process: Process) -> None:
    with suppress(ProcessLookupError):
        process.kill()
    await process.communicate()
