"""Tells the hub's failures apart, since each has its own remedy."""

from __future__ import annotations

import errno
import re
from collections.abc import Iterator
from contextlib import contextmanager

from huggingface_hub import constants, errors, get_token

from quantserve.errors import CheckpointError

_GIVE_TOKEN = "set HF_TOKEN (tokenSecretRef in a QuantModel)"
_SECRETS_IN_URLS = re.compile(r"(?<=//)[^/@\s]*@|\?[^\s')]+")  # a mirror's password, a download's signature


@contextmanager
def explained(repo: str, revision: str) -> Iterator[None]:
    try:
        yield
    except CheckpointError:
        raise
    except Exception as error:  # which HTTP library raises depends on huggingface_hub's version
        raise CheckpointError.of(*_explain(error, repo, revision)) from error


def disk_full(repo: str, detail: str) -> tuple[str, str]:
    return "disk_full", (
        f"The disk under {constants.HF_HUB_CACHE} is too full to download {repo}: {detail}. "
        "Free some space, enlarge the volume, or point HF_HUB_CACHE elsewhere."
    )


def _explain(error: Exception, repo: str, revision: str) -> tuple[str, str]:
    causes = list(_causes(error))
    for cause in causes:
        if isinstance(cause, errors.HfHubHTTPError) and (refusal := _refusal(cause, repo, revision)):
            return refusal
        if isinstance(cause, errors.HFValidationError):
            return "model_not_found", f"Model {repo!r} not found: there is no such folder, and it is not a hub id."
        number = getattr(cause, "errno", None)
        if number in (errno.ENOSPC, errno.EDQUOT) or "No space left on device" in str(cause):
            return disk_full(repo, "no space is left")
        if number in (errno.EACCES, errno.EROFS, errno.ENOTDIR) and getattr(cause, "filename", None):
            return "cache_not_writable", f"Cannot download {repo}: {cause}. Point HF_HUB_CACHE at a writable folder."

    if any("CERTIFICATE_VERIFY_FAILED" in str(cause) for cause in causes):
        remedy = "If a proxy or mirror uses a private CA, point SSL_CERT_FILE at its certificate."
    elif constants.HF_HUB_OFFLINE:
        remedy = "HF_HUB_OFFLINE is set, and the model is not in the cache: unset it."
    else:
        remedy = "Try again, or check the network, HTTPS_PROXY and HF_ENDPOINT."
    detail = str(error).strip().partition("\n")[0] or type(error).__name__
    message = f"{repo} is not a folder, and the hub at {constants.ENDPOINT} cannot be reached ({detail}). {remedy}"
    return "hub_unreachable", _SECRETS_IN_URLS.sub("", message)


def _refusal(error: errors.HfHubHTTPError, repo: str, revision: str) -> tuple[str, str] | None:
    status = getattr(error.response, "status_code", None)
    if isinstance(error, errors.RevisionNotFoundError):
        return "revision_not_found", f"{repo} has no branch, tag or commit {revision!r}. Check the revision."
    if isinstance(error, errors.GatedRepoError) and status == 403:
        return "hub_licence_not_accepted", (
            f"{repo} is gated, and the token's account has no access. Accept its licence on the model's page."
        )
    if status == 401 and get_token():
        return "hub_token_missing", f"The hub rejected the token for {repo}: {_GIVE_TOKEN} to a valid one."
    if isinstance(error, errors.GatedRepoError):
        return "hub_token_missing", f"{repo} is gated and no token was given. Accept its licence and {_GIVE_TOKEN}."
    if status in (401, 403, 404):  # the hub does not say whether a private model exists
        return "model_not_found", (
            f"Model {repo!r} not found: there is no such folder, and the hub answered {status} for {revision!r}. "
            f"Check the name and revision; for a private model, {_GIVE_TOKEN} to a token that may read it."
        )
    return None


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    for _ in range(10):
        if error is None:
            return
        yield error
        error = error.__cause__ or error.__context__
