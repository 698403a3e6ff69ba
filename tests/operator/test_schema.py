"""The CRD, the operator's types, the command line and the docs must agree."""

import json
import re
from pathlib import Path

import jsonschema
import pytest
import typer
import yaml

from quantserve import errors
from quantserve.api.options import ChatOptions, ServerOptions
from quantserve.cli.flags import with_options
from quantserve.cli.inspect import InspectOptions
from quantserve.cli.main import normalize
from quantserve.cli.serve_options import ServeOptions
from quantserve.options import EngineOptions
from quantserve.settings import flag_name
from quantserve.vllm_flags.table import SPELLINGS
from quantserve_operator import crd
from quantserve_operator.builders.command import inspect_command, serve_command
from quantserve_operator.builders.pods import group_pods
from quantserve_operator.decision.revisions import UNPLACED
from quantserve_operator.model import Model
from quantserve_operator.record import ANYTHING
from tests.support.operator import EVERYTHING, model, revision, settings, stored_models

ROOT = Path(__file__).parents[2]


def crd_schema(name):
    return yaml.safe_load((ROOT / f"charts/quantserve/schema/{name}.yaml").read_text())


@pytest.mark.parametrize(("path", "text"), crd.generated_files().items(), ids=crd.generated_files())
def test_the_generated_files_are_current(path, text):
    assert (ROOT / path).read_text() == text, "run `python -m quantserve_operator.crd`"


def validate(name, body):
    """All but the CEL rules, which e2e/test_manifests.py leaves to a real API server."""
    schema = crd_schema(name)
    jsonschema.Draft4Validator(schema).validate(body)
    assert list(pruned(schema, body)) == []


def pruned(schema, value):
    """The fields that the API server would drop."""
    if isinstance(value, list):
        yield from (name for item in value for name in pruned(schema["items"], item))
    elif isinstance(value, dict) and "properties" in schema and ANYTHING not in schema:
        for name, field in value.items():
            yield from pruned(schema["properties"][name], field) if name in schema["properties"] else [name]


@pytest.mark.parametrize("body", stored_models(), ids=lambda body: body["metadata"]["name"])
def test_what_release_f998260_stored_opens_whole_and_keeps_its_hash_and_command(body):
    validate("spec", body["spec"])
    validate("status", body["status"])
    stored = Model.parse(body)
    assert stored.revision_name == body["status"]["currentRevision"]
    assert stored.status.model_dump(mode="json", by_alias=True, exclude_unset=True) == body["status"]
    (pod, *_) = group_pods(stored, stored.status.current, "g", settings())
    assert pod["spec"]["containers"][0]["command"] == json.loads(body["metadata"]["annotations"]["command"])


@pytest.mark.parametrize(
    ("typed", "is_valid"),
    [(0.9, True), ("0.9", True), (1, True), (0, False), (90, False), ("90%", False), (True, False)],
)
def test_a_share_is_a_number_or_a_string(typed, is_valid):
    spec = {"model": "hf://org/model", "engine": {"gpuMemoryUtilization": typed}}
    assert jsonschema.Draft4Validator(crd_schema("spec")).is_valid(spec) == is_valid


def test_quoting_a_number_makes_no_revision():
    def name(kind):
        return model(engine={"gpuMemoryUtilization": kind(0.9)}, verification={"maxKL": kind(0.1)}).revision_name

    assert name(float) == name(str)


def example_specs():
    for path in sorted((ROOT / "examples").rglob("*.yaml")):
        for document in yaml.safe_load_all(path.read_text()):
            if document["kind"] == "QuantModel":
                yield pytest.param(document["spec"], id=document["metadata"]["name"])


@pytest.mark.parametrize(
    "spec", [*example_specs(), EVERYTHING, {"verification": {"mode": "Skip"}}, {"parallelism": {"experts": False}}]
)
def test_the_commands_accept_what_the_operator_gives_them(spec):
    example = model(**spec)
    app, parsed = typer.Typer(), []

    @app.command("serve")
    @with_options
    def fake_serve(options: EngineOptions, serve: ServeOptions, server: ServerOptions, chat: ChatOptions):
        parsed.append(options)

    @app.command("inspect")
    @with_options
    def fake_inspect(options: EngineOptions, own: InspectOptions, serve: ServeOptions, chat: ChatOptions):
        parsed.append(options)

    for command in (inspect_command(example.template), serve_command(example.key, revision(example))):
        app(normalize(command[1:]), standalone_mode=False)
    assert [options.tensor_parallel_size for options in parsed] == [example.spec.parallelism.tensor or 1] * 2
    assert [options.enable_expert_parallel for options in parsed] == [example.spec.parallelism.experts] * 2


def test_the_docs_explain_every_reason():
    source = "".join(path.read_text() for path in (ROOT / "operator").rglob("*.py"))
    reasons = set(re.findall(r'(?:reason=|SpecError\(\s*|Finding\(\s*"\w+", )"(\w+)"', source))
    reasons |= {*errors.PROBLEM_REASONS.values(), *UNPLACED, errors.OptionError.reason, errors.RankFailure.reason}
    reasons |= set(re.findall(r'^[A-Z_]+ = "([A-Z][a-z]+[A-Za-z]*)"$', source, re.MULTILINE))
    docs = (ROOT / "docs/operations.md").read_text()
    assert len(reasons) > 30
    assert [reason for reason in reasons if f"`{reason}`" not in docs] == []


GUARDED = (
    "host port grpc_port api_key model served_model_name device drain_seconds ssl_keyfile ssl_certfile config "
    "tensor_parallel_size pipeline_parallel_size data_parallel_size ray_address distributed_executor_backend "
    "revision tokenizer tokenizer_revision speculative_config no_verify verify_warn_only"
)


def test_no_spelling_gets_round_the_rules_on_extra_args():
    schema = yaml.safe_load((ROOT / "charts/quantserve/schema/spec.yaml").read_text())
    rules = schema["properties"]["engine"]["properties"]["extraArgs"]["items"]["x-kubernetes-validations"]
    patterns = [re.fullmatch(r"!self.matches\('(.*)'\)", each["rule"])[1] for each in rules]
    is_forbidden = re.compile("|".join(patterns)).search
    spellings = [spelling for spelling, name in SPELLINGS.items() if name in GUARDED.split()]
    spellings += [flag_name(name) for name in GUARDED.split()]
    spellings += ["--" + spelling[2:].replace("-", "_") for spelling in spellings if spelling.startswith("--")]
    words = [spelling + ending for spelling in spellings for ending in ("", "=2", "2", ".method=mtp", ".a+=b")]
    passing = [word for word in [*words, "--verify=false", "--no-verify-warn-only=no"] if not is_forbidden(word)]
    for word in passing:
        with pytest.raises(errors.OptionError):
            normalize(["serve", "model", word])
    assert not any(map(is_forbidden, ["--config-format=hf", "--tokenizer-mode=auto", "--hf-overrides.a=1"]))


@pytest.mark.parametrize(
    ("source", "is_valid"),
    [
        ("hf://org/model:UD-Q4_K_XL", True),
        ("hf://org/model:Q8_0/model-00001-of-00002.gguf", True),
        ("pvc://store/llama:Q4_K_M", True),
        ("s3://bucket/llama:Q4_K_M", True),
        ("s3://key:secret@bucket/llama", False),
        ("hf://org/model:", False),
        ("hf://org/model:a://b", False),
        ("pvc://store:Q4_K_M", False),
    ],
)
def test_a_source_may_choose_a_gguf(source, is_valid):
    declared = {path: field for path, field, _ in crd.fields(crd_schema("spec"))}
    (validation,) = declared["model"]["x-kubernetes-validations"]
    in_cel = validation["rule"].split("'")[1].replace("\\\\", "\\")
    for pattern in (in_cel, declared["engine.tokenizer"]["pattern"]):
        assert bool(re.match(pattern, source)) == is_valid
