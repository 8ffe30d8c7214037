"""What an adapter may be called."""

import re

NAME = "[A-Za-z0-9][A-Za-z0-9._-]{0,127}"


def is_name(text: str) -> bool:
    return re.fullmatch(NAME, text) is not None
