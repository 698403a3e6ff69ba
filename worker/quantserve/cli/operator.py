"""`quantserve operator`."""

from __future__ import annotations

import asyncio
import json
import logging
import os

from quantserve.errors import OptionError


def operator() -> None:
    """Run the Kubernetes operator. The Helm chart starts it and supplies its settings."""
    from quantserve_operator.main import run
    from quantserve_operator.settings import Settings

    try:
        settings = json.loads(os.environ["QUANTSERVE_OPERATOR_SETTINGS"])
        settings["workerKey"] = os.environ["QUANTSERVE_WORKER_KEY"]
    except KeyError as missing:
        raise OptionError(f"{missing} is not set. Install the operator with its Helm chart, which sets it.") from None
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(levelname)s %(message)s", force=True)
    logging.getLogger("kopf").setLevel(logging.WARNING)
    asyncio.run(run(Settings.model_validate(settings)))
