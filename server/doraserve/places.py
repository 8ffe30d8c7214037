"""Where doraserve keeps files for the user, unless told otherwise."""

import hashlib
import re
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from platformdirs.api import PlatformDirsABC


def default_store(model: str) -> Path:
    model = str(Path(model).resolve()) if Path(model).is_dir() else model
    label = re.sub(r"[^\w.-]", "_", Path(model).name)[:64]
    digest = hashlib.sha256(model.encode()).hexdigest()[:12]
    return _folders().user_data_path / "stores" / f"{label}-{digest}"


def adapter_cache() -> Path:
    return _folders().user_cache_path / "adapters"


def token_file(port: int) -> Path:
    return _folders().user_state_path / f"admin-token-{port}"


def _folders() -> "PlatformDirsABC":
    # Imported here, so that the GPU check runs on a host that has only the machine-learning stack.
    from platformdirs import PlatformDirs

    return PlatformDirs("doraserve")
