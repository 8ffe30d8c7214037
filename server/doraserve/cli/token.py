"""Where the server keeps an admin token that it made, and the admin client finds it."""

import os
import tempfile
from pathlib import Path

from doraserve.places import token_file

VARIABLE = "DORASERVE_ADMIN_TOKEN"


def save_token(token: str, port: int) -> Path:
    path = token_file(port)
    path.parent.mkdir(parents=True, exist_ok=True, mode=0o700)
    descriptor, staged = tempfile.mkstemp(dir=path.parent)  # Mode 0600 from the start.
    with os.fdopen(descriptor, "w") as file:
        file.write(token)
    return Path(staged).replace(path)
