from __future__ import annotations

import json
from pathlib import Path
from typing import Any

from quantserve.errors import CheckpointError


def read_settings(path: Path) -> dict[str, Any]:
    """An optional JSON file's object; empty when the file is absent."""
    if not path.is_file():
        return {}
    try:
        settings = json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        message = f"{path} cannot be read ({error}). Correct it, or download it again."
        raise CheckpointError.of("invalid_config", message) from None
    if not isinstance(settings, dict):
        raise CheckpointError.of("invalid_config", f"{path} does not hold a JSON object. Download it again.")
    return settings
