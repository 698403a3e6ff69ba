"""`quantserve operator`."""

from __future__ import annotations

import asyncio
import json
import logging
import os

from quantserve.errors import OptionError
from quantserve.escaping import EscapingFormatter


def operator() -> None:
    """Run the Kubernetes operator. The Helm chart starts it and supplies its settings."""
    from quantserve_operator.main import run
    from quantserve_operator.settings import Settings

    try:
        settings = json.loads(os.environ["QUANTSERVE_OPERATOR_SETTINGS"])
        settings["workerKey"] = os.environ["QUANTSERVE_WORKER_KEY"]
    except KeyError as missing:
        raise OptionError(f"{missing} is not set. Install the operator with its Helm chart, which sets it.") from None
    if not settings["workerKey"].strip():  # anyone could work out the keys that derive from it
        raise OptionError("QUANTSERVE_WORKER_KEY is empty. Put a random key in the worker-key Secret's entry `key`.")
    handler = logging.StreamHandler()
    handler.setFormatter(EscapingFormatter("%(asctime)s %(levelname)s %(message)s"))
    logging.basicConfig(level=logging.INFO, handlers=[handler], force=True)
    logging.getLogger("kopf").setLevel(logging.WARNING)
    asyncio.run(run(Settings.model_validate(settings)))
