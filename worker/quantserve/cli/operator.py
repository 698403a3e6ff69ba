"""`quantserve operator`."""

from __future__ import annotations

import asyncio
import json
import logging
import os
from pathlib import Path

from quantserve.errors import OptionError
from quantserve.escaping import EscapingFormatter


def operator() -> None:
    """Run the Kubernetes operator. The Helm chart starts it and supplies its settings."""
    from quantserve_operator.main import run
    from quantserve_operator.settings import Settings

    try:
        settings = json.loads(os.environ["QUANTSERVE_OPERATOR_SETTINGS"])
        key_file = Path(os.environ["QUANTSERVE_WORKER_KEY_FILE"])
    except KeyError as missing:
        raise OptionError(f"{missing} is not set. Install the operator with its Helm chart, which sets it.") from None
    key = key_file.read_bytes().decode() if key_file.exists() else ""
    if not key.strip():  # anyone could work out the keys that derive from it
        raise OptionError("The worker key is empty. Put a random key in the worker-key Secret's entry `key`.")
    settings |= {"workerKey": key, "podIp": os.environ.get("QUANTSERVE_POD_IP", "")}
    handler = logging.StreamHandler()
    handler.setFormatter(EscapingFormatter("%(asctime)s %(levelname)s %(message)s"))
    logging.basicConfig(level=logging.INFO, handlers=[handler], force=True)
    asyncio.run(run(Settings.model_validate(settings), key_file))
