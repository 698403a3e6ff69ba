"""The CRD, the operator's types, the command line and the docs must agree."""

import re
from pathlib import Path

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
from quantserve_operator.builders.command import inspect_command, serve_command
from quantserve_operator.revisions import UNPLACED
from quantserve_operator.spec import Spec
from quantserve_operator.status import Status
from tests.support.operator import model, revision

ROOT = Path(__file__).parents[2]
OPAQUE = ("podTemplate", "checks")  # passed on as they are


def crd_schema(name):
    return yaml.safe_load((ROOT / f"charts/quantserve/schema/{name}.yaml").read_text())


def fields(schema, definitions=None, path=""):
    """Yields each field's path and schema."""
    for option in [schema, *schema.get("anyOf", [])]:
        option = option.get("items", option)
        option = definitions[option["$ref"].rpartition("/")[2]] if "$ref" in option else option
        for name, field in option.get("properties", {}).items():
            yield f"{path}.{name}", field
            if name not in OPAQUE:
                yield from fields(field, definitions, f"{path}.{name}")


@pytest.mark.parametrize(("name", "record"), [("spec", Spec), ("status", Status)])
def test_the_crd_describes_exactly_the_operators_fields(name, record):
    schema = record.model_json_schema()
    typed, declared = dict(fields(schema, schema["$defs"])), dict(fields(crd_schema(name)))
    assert typed.keys() == declared.keys()
    for path, field in declared.items():
        assert field["description"]
        if field.get("default"):
            assert field["default"] == typed[path]["default"], path


def example_specs():
    for path in sorted((ROOT / "examples").rglob("*.yaml")):
        for document in yaml.safe_load_all(path.read_text()):
            if document["kind"] == "QuantModel":
                yield pytest.param(document["spec"], id=document["metadata"]["name"])


EVERYTHING = {
    "engine": {"chatTemplate": "{{ messages }}"},
    "speculative": {"method": "NGram"},
    "verification": {
        "mode": "Warn",
        "maxKL": "0.2",
        "maxBitsPerByte": "3",
        "checks": [{"prompt": "a", "contains": "b"}],
    },
}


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
        ("hf://org/model:", False),
        ("hf://org/model:a://b", False),
        ("pvc://store:Q4_K_M", False),
    ],
)
def test_a_source_may_choose_a_gguf(source, is_valid):
    declared = dict(fields(crd_schema("spec")))
    (validation,) = declared[".model"]["x-kubernetes-validations"]
    in_cel = validation["rule"].split("'")[1].replace("\\\\", "\\")
    for pattern in (in_cel, declared[".engine.tokenizer"]["pattern"]):
        assert bool(re.match(pattern, source)) == is_valid
