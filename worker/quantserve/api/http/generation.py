"""The fields that every dialect takes beside its own: sampling, and vLLM's additions."""

from __future__ import annotations

from typing import TYPE_CHECKING, Annotated, Any

from pydantic import Field, create_model

from quantserve.api.http.bodies import Body, Count, Items, Object, Whole, bounds, json_text
from quantserve.api.http.framing import Json
from quantserve.errors import InvalidRequest
from quantserve.sampling import LOGIT_BIAS, PARAMETERS, PRIORITY, SEED, Parameter

ANY_OBJECT = '{"type": "object"}'
Filled = Annotated[str, Field(min_length=1)]
CountOrAll = Annotated[int, Field(ge=-1, lt=2**31), Whole]

_SAME_IN_PROTO = (
    *("model", "seed", "priority", "stop_token_ids", "ignore_eos", "add_special_tokens", "cache_salt", "min_tokens"),
    *("bad_words", "allowed_token_ids", "truncate_prompt_tokens", "truncation_side", "include_stop_str_in_output"),
)
_STRUCTURES = ("json", "regex", "choice", "grammar")


def _optional_field(parameter: Parameter) -> Any:
    if parameter.kind is int:
        return Annotated[int, bounds(parameter), Whole] | None, None
    return float | None, None


if TYPE_CHECKING:
    SamplingBody = Body
else:
    _FIELDS = {name: _optional_field(parameter) for name, parameter in PARAMETERS.items()}
    SamplingBody = create_model("SamplingBody", __base__=Body, **_FIELDS)


class StructuredOutputs(Object):
    ignored = ("disable_any_whitespace", "disable_fallback")
    remedies = {"structural_tag": "Give tools that are strict, or a grammar."}  # noqa: RUF012

    json_: str | Json | None = Field(None, alias="json")
    json_object: bool | None = None
    regex: Filled | None = None
    choice: Annotated[Items[str], Field(min_length=1)] | None = None
    grammar: Filled | None = None


class GenerationBody(SamplingBody):
    remedies = {  # noqa: RUF012
        "prompt_logprobs": "To score a prompt, send it to /v1/completions with echo and logprobs.",
        "chat_template": "Start the server with --chat-template.",
        "functions": "Send them as tools.",
        "function_call": "Use tool_choice.",
        "use_beam_search": "There is no beam search. Use n to sample several answers.",
        "best_of": "Use n, with logprobs to choose among the answers.",
    }

    stream: bool | None = None
    seed: Annotated[int, bounds(SEED), Whole] | None = None
    priority: Annotated[int, bounds(PRIORITY), Whole] | None = None
    logit_bias: Annotated[dict[str, Any], Field(description="Biases from -100 to 100, by token id.")] | None = None
    stop: str | Items[str] | None = None
    stop_token_ids: Items[Count] | None = None
    include_stop_str_in_output: bool | None = None
    ignore_eos: bool | None = None
    min_tokens: Annotated[Count, Whole] | None = None
    bad_words: Items[str] | None = None
    allowed_token_ids: Annotated[Items[Count], Field(min_length=1)] | None = None
    add_special_tokens: bool | None = None
    skip_special_tokens: bool | None = None
    truncate_prompt_tokens: CountOrAll | None = None
    truncation_side: str | None = None
    cache_salt: str | None = None
    structured_outputs: StructuredOutputs | None = None
    guided_json: str | Json | None = None
    guided_regex: Filled | None = None
    guided_choice: Annotated[Items[str], Field(min_length=1)] | None = None
    guided_grammar: Filled | None = None


class ReasoningBody(Body):
    include_reasoning: bool | None = None
    thinking_token_budget: CountOrAll | None = None

    def budget(self) -> int | None:
        return None if self.thinking_token_budget == -1 else self.thinking_token_budget


def same_fields(body: Body, *names: str) -> dict[str, Any]:
    return {name: getattr(body, name) for name in names}


def generation_fields(body: GenerationBody, json_schema: str | None) -> dict[str, Any]:
    """Of a GenerateRequest. `json_schema` is from the dialect's own field."""
    fields = same_fields(body, *_SAME_IN_PROTO)
    for name, parameter in PARAMETERS.items():
        if (value := getattr(body, name)) is not None:
            fields[name] = parameter.canonical(value)
    return fields | {
        "logit_bias": _logit_bias(body.logit_bias or {}),
        "stop": [body.stop] if isinstance(body.stop, str) else body.stop,
        "keep_special_tokens": body.skip_special_tokens is False,
        **_structure(body, json_schema),
    }


def structure_names(body: GenerationBody) -> dict[str, str]:
    """What the client called its schema, regex, choice or grammar, for `errors.renaming`."""
    return {"response_format" if kind == "json" else kind: field for field, kind, _ in _structures(body)}


def _structures(body: GenerationBody) -> list[tuple[str, str, Any]]:
    """The field, kind and value of each that is given under one of vLLM's names."""
    found = [(f"guided_{kind}", kind, getattr(body, f"guided_{kind}")) for kind in _STRUCTURES]
    if nested := body.structured_outputs:
        values = (nested.json_, nested.regex, nested.choice, nested.grammar)
        found += [(f"structured_outputs.{kind}", kind, value) for kind, value in zip(_STRUCTURES, values, strict=True)]
        if nested.json_object:
            found.append(("structured_outputs.json_object", "json", ANY_OBJECT))
    return [each for each in found if each[2] is not None]


def _structure(body: GenerationBody, json_schema: str | None) -> dict[str, Any]:
    given = _structures(body)
    if not given:
        return {"json_schema": json_schema}
    field, kind, value = given[0]
    # Clients for older vLLMs send json_object beside guided_json, which says the same and more.
    is_narrowed = kind == "json" and json_schema == ANY_OBJECT
    if len(given) > 1 or (json_schema and not is_narrowed):
        raise InvalidRequest(f"{field} is not the only format given for the answer. Give one.", field)
    if kind != "json":
        return {kind: value}
    if value == "":
        raise InvalidRequest(f"{field} is empty. Give a JSON schema.", field)
    return {"json_schema": value if isinstance(value, str) else json_text(value)}


def _logit_bias(biases: dict[str, Any]) -> dict[int, float]:
    least, most = LOGIT_BIAS.least, LOGIT_BIAS.most
    for token, bias in biases.items():
        is_token_id = token.isdecimal() and len(token) < 10
        is_bias = type(bias) in (int, float) and least <= bias <= most
        if not (is_token_id and is_bias):
            raise InvalidRequest(f"logit_bias must map token ids to numbers from {least} to {most}.", "logit_bias")
    return {int(token): bias for token, bias in biases.items()}
