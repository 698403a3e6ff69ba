"""Tells an object store's failures apart, since each has its own remedy.

obstore's messages are never quoted or chained. They hold the request's URL, which may carry a signature, and the
server's answer, in which S3 repeats the key's id and the session token.
"""

from __future__ import annotations

import re
from collections.abc import Iterator
from contextlib import contextmanager

from obstore.exceptions import BaseError, InvalidPathError

from quantserve.checkpoint.sources.address import AZURE_ACCOUNT, Address, variable
from quantserve.errors import CheckpointError

_STATUS = re.compile(r"status code: (\d{3})")
_CODE = re.compile(r"<Code>([A-Za-z]{1,60})</Code>")
_REGION = re.compile(r"<Region>([a-z0-9-]{1,40})</Region>")
# Objects are only ever read by GET, so a PUT or a POST asked for credentials.
_TOKEN_REQUEST = re.compile(r"token (request|file)|performing (PUT|POST) |/latest/meta-data/|/v\d/credentials")
_NETWORK_FAULT = re.compile(r"Connection refused|Connection reset|dns error|timed out|No route|unreachable")
_WRONG_REGION = ("AuthorizationHeaderMalformed", "IllegalLocationConstraintException", "PermanentRedirect")
_BAD_CREDENTIALS = ("InvalidAccessKeyId", "SignatureDoesNotMatch", "AuthenticationFailed")
_BAD_TOKEN = ("ExpiredToken", "InvalidToken", "InvalidTokenId", "InvalidAuthenticationInfo")
_PASSING_STATUSES = (408, 429, 500, 502, 503, 504)
_IN_A_POD = "In a QuantModel, variables go in podTemplate's env."


@contextmanager
def explained(address: Address, name: str | None = None, *, connecting: bool = False) -> Iterator[None]:
    """`name` is the object that is read, if one is."""
    try:
        yield
    except InvalidPathError:
        message = f"A key under {address} has an empty step, dots for a step, or a control character. Rename it."
        raise CheckpointError.of("unsafe_path", message) from None
    except (BaseError, OSError, ValueError) as error:
        if connecting:
            raise _bad_settings(address, str(error)) from None
        raise _failed_request(address, name, str(error)) from None


def changed(address: Address, what: str) -> CheckpointError:
    message = (
        f"In {address}, {what} changed after it was pinned, and old and new files are never mixed. "
        "To serve what is there now, start again without --revision; for a QuantModel, change its annotation "
        "quantserve.dev/restartedAt. Upload each version of a model to a folder of its own."
    )
    return CheckpointError.of("store_changed", message)


def misconfigured(address: Address, why: str) -> CheckpointError:
    return CheckpointError.of("store_misconfigured", f"Cannot read {address}. {why}")


def _bad_settings(address: Address, text: str) -> CheckpointError:
    if "Missing AccessKeyId" in text or "Missing SecretAccessKey" in text:
        return _no_credentials(address, "Only one half of a key was given")
    if "Account must be specified" in text:
        return misconfigured(address, f"Set {AZURE_ACCOUNT} to the storage account. {_IN_A_POD}")
    if "No CA certificates" in text:
        return misconfigured(address, "SSL_CERT_FILE names no file of certificates. Correct it, or unset it.")
    suspects = _given_credentials(address) or "the store's variables"
    return misconfigured(address, f"A setting is malformed, or names a file that cannot be read. Check {suspects}.")


def _failed_request(address: Address, name: str | None, text: str) -> CheckpointError:
    status = int(_found(_STATUS, text) or 0)
    code = _found(_CODE, text)
    answer = f"{status} {code}".strip()
    service = address.service
    if _TOKEN_REQUEST.search(text):
        if given := _given_credentials(address):
            message = f"No token for {address} was issued in exchange for {given}. Check that, and the identity's role."
            return CheckpointError.of("store_access_denied", message)
        return _no_credentials(address, "There are no credentials")
    if code in _WRONG_REGION or "incorrectly configured region" in text:
        region = _found(_REGION, text) or "its own"
        return misconfigured(address, f"The bucket is in another region. Set AWS_REGION to {region}. {_IN_A_POD}")
    if name is not None and status in (404, 412):
        return changed(address, name)
    if status == 404:
        where = f"{_store(address)} has no {service.bucket} {address.bucket}"
        message = f"Model {address} not found: {where}. Check the name, and {service.endpoints[0]}."
        return CheckpointError.of("model_not_found", message)
    if status in (401, 403) or code in _BAD_TOKEN:
        return _refusal(address, code, answer)
    if "non-partial response" in text:
        return misconfigured(address, f"{name} is not served by ranges. Store it without a Content-Encoding.")
    if "invalid list response" in text or (status and status not in _PASSING_STATUSES):
        what = answer if status else "with no listing"
        return misconfigured(address, f"The store answered {what}. Check the URL, and {service.endpoints[0]}.")
    if "InvalidCertificate" in text:
        why = "The store's certificate is not trusted. If it is from a private CA, point SSL_CERT_FILE at the CA's."
        return misconfigured(address, why)
    detail = answer if status else _found(_NETWORK_FAULT, text) or "the request failed"
    message = (
        f"Cannot read {address}: {_store(address)} cannot be reached ({detail}). "
        f"Try again, or check the network, HTTPS_PROXY and {service.endpoints[0]}."
    )
    return CheckpointError.of("store_unreachable", message)


def _refusal(address: Address, code: str, answer: str) -> CheckpointError:
    service = address.service
    if variable(service.unsigned).lower() in ("true", "1", "yes", "on", "y"):
        message = f"{address} is not public ({answer}). Unset {service.unsigned}, and set {service.give_credentials}."
        return CheckpointError.of("store_credentials_missing", message)
    given = _given_credentials(address) or "this machine's identity"
    if code in _BAD_CREDENTIALS + _BAD_TOKEN:
        remedy = f"The credentials are wrong or have expired, or are meant for another store. Check {given}."
    elif code == "RequestTimeTooSkewed":
        remedy = "Set this machine's clock."
    else:
        remedy = f"Check {given}. Reading a model takes {service.permissions}."
    return CheckpointError.of("store_access_denied", f"Access to {address} was refused ({answer}). {remedy}")


def _no_credentials(address: Address, why: str) -> CheckpointError:
    service = address.service
    message = (
        f"{why} for {address}. Set {service.give_credentials}, or use a workload identity. "
        f"For a public {service.bucket}, set {service.unsigned}=true. {_IN_A_POD}"
    )
    return CheckpointError.of("store_credentials_missing", message)


def _given_credentials(address: Address) -> str:
    """The variables' names."""
    return ", ".join(filter(variable, address.service.credentials))


def _store(address: Address) -> str:
    return f"the store at {address.endpoint}" if address.endpoint else "the store"


def _found(pattern: re.Pattern[str], text: str) -> str:
    match = pattern.search(text)
    return match[pattern.groups] if match else ""
