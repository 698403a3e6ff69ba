"""Tells the hub's failures apart, since each has its own remedy."""

from __future__ import annotations

import errno
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from huggingface_hub import constants, errors, get_token

from quantserve.checkpoint.sources.cache import cannot_write, is_disk_full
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


def causes(error: BaseException | None) -> Iterator[BaseException]:
    for _ in range(10):
        if error is None:
            return
        yield error
        error = error.__cause__ or error.__context__


def response_of(error: Exception) -> Any:
    """The hub's answer, or None if the failure is not one."""
    return next((cause.response for cause in causes(error) if isinstance(cause, errors.HfHubHTTPError)), None)


def is_untrusted(error: Exception) -> bool:
    return any("CERTIFICATE_VERIFY_FAILED" in str(cause) for cause in causes(error))


def _explain(error: Exception, repo: str, revision: str) -> tuple[str, str]:
    for cause in causes(error):
        if isinstance(cause, errors.HfHubHTTPError) and (refusal := _refusal(cause, repo, revision)):
            return refusal
        if isinstance(cause, errors.HFValidationError):
            return "model_not_found", f"Model {repo!r} not found: there is no such folder, and it is not a hub id."
        is_refused = getattr(cause, "errno", None) in (errno.EACCES, errno.EROFS, errno.ENOTDIR)
        if is_disk_full(cause) or (is_refused and getattr(cause, "filename", None)):
            return cannot_write(repo, cause)

    if is_untrusted(error):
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
    reason = _reason(error.response)
    if isinstance(error, errors.RevisionNotFoundError):
        return "revision_not_found", f"{repo} has no branch, tag or commit {revision!r}. Check the revision."
    if isinstance(error, errors.GatedRepoError) and status == 403:
        return "hub_licence_not_accepted", (
            f"{repo} is gated, and the token's account has no access. Accept its licence on the model's page.{reason}"
        )
    if status == 401 and get_token():
        return "hub_token_missing", f"The hub rejected the token for {repo}: {_GIVE_TOKEN} to a valid one."
    if isinstance(error, errors.GatedRepoError):
        return "hub_token_missing", f"{repo} is gated and no token was given. Accept its licence and {_GIVE_TOKEN}."
    if status == 429:
        return "hub_unreachable", (
            f"The hub is limiting requests for {repo} (429). "
            f"Try again later, or {_GIVE_TOKEN}, which raises the limit.{reason}"
        )
    if status in (403, 451) and not isinstance(error, errors.RepositoryNotFoundError):
        return "hub_access_denied", (
            f"The hub refused access to {repo} ({status}).{reason} Check the token's permissions: a fine-grained one "
            "must be allowed to read this repository, or gated ones. A proxy may have refused, too."
        )
    if isinstance(error, errors.EntryNotFoundError):
        return "missing_file", f"The hub lists a file of {repo} that it does not serve. Check HF_ENDPOINT.{reason}"
    if status in (401, 403, 404):  # the hub does not say whether a private model exists
        return "model_not_found", (
            f"Model {repo!r} not found: there is no such folder, and the hub answered {status} for {revision!r}. "
            f"Check the name and revision; for a private model, {_GIVE_TOKEN} to a token that may read it."
        )
    return None


def _reason(response: Any) -> str:
    """The hub's own words, as a sentence to follow another."""
    said = " ".join(response.headers.get("X-Error-Message", "").split())[:300]
    return f' It says: "{_SECRETS_IN_URLS.sub("", said)}"' if said else ""
