"""Numbers of bytes, as people write them."""

import re

MiB, GiB = 2**20, 2**30


def parse_size(text: str) -> int:
    """`4GiB` and `4Gi` are powers of 1024; `4GB` and `4G` are powers of 1000."""
    match = re.fullmatch(r"(\d+(?:\.\d+)?) *(?:([kmgt])(i?))?b?", text.strip().lower())
    if not match:
        raise ValueError(f"{text!r} is not a size such as 512MiB or 4GiB")
    number, prefix, binary = match.groups()
    return int(float(number) * (1024 if binary else 1000) ** " kmgt".index(prefix or " "))


def format_size(size: float) -> str:
    for unit in ("B", "KiB", "MiB"):
        if abs(size) < 1024:
            return f"{size:.4g} {unit}"
        size /= 1024
    return f"{size:.4g} GiB"
