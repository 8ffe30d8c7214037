"""From tokens to text, one token at a time."""

from collections.abc import Sequence

from doraserve.model.tokenizer import Vocabulary

INCOMPLETE = "\ufffd"
CONTEXT = 8


class Detokenizer:
    """Decodes each token after those before it, which decide its leading space and its bytes."""

    def __init__(self, vocabulary: Vocabulary, context: Sequence[int] = ()) -> None:
        self._vocabulary = vocabulary
        tail = [token for token in context[-CONTEXT:] if token not in vocabulary.special]
        endings = (tail[start:] for start in reversed(range(len(tail))))
        # It starts with the context's last whole character, if there is one.
        self._window = next((e for e in endings if INCOMPLETE not in vocabulary.decode(e)), [])
        self._given = vocabulary.decode(self._window)  # The window's text that is not to be given.
        self._settled = len(self._window)

    def push(self, token: int) -> str:
        """The text that `token` completes. Special tokens have none."""
        if token in self._vocabulary.special:
            return ""
        self._window.append(token)
        text = self._vocabulary.decode(self._window)
        if text.endswith(INCOMPLETE):
            new = text.rstrip(INCOMPLETE)[len(self._given) :]
            self._given += new
            return new
        new = text[len(self._given) :]
        self._window = self._window[self._settled :]
        self._settled, self._given = len(self._window), self._vocabulary.decode(self._window)
        return new

    def flush(self) -> str:
        """What is left: a character that will never be completed."""
        return self._vocabulary.decode(self._window)[len(self._given) :]


class StopStrings:
    """Holds back text that may turn out to begin a stop string."""

    def __init__(self, stops: Sequence[str]) -> None:
        self._stops, self._held = stops, ""
        self.found = False

    def push(self, text: str, may_stop: bool = True) -> str:
        """The text that is now certain to come before any stop string."""
        fresh, text = len(self._held), self._held + text
        starts = [text.find(stop, max(0, fresh - len(stop) + 1)) for stop in self._stops]
        if may_stop and (found := [start for start in starts if start >= 0]):
            self.found, self._held = True, ""
            return text[: min(found)]
        certain = min((_possible_start(text, stop) for stop in self._stops), default=len(text))
        self._held = text[certain:]
        return text[:certain]

    def flush(self) -> str:
        held, self._held = self._held, ""
        return held


def _possible_start(text: str, stop: str) -> int:
    start = text.find(stop[0], max(0, len(text) - len(stop) + 1))
    while start >= 0 and not stop.startswith(text[start:]):
        start = text.find(stop[0], start + 1)
    return len(text) if start < 0 else start
