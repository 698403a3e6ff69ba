"""The gRPC services, and the replica's side of resumed streams."""

import json
import subprocess
import sys
from pathlib import Path

import grpc
import pytest
from google.protobuf.descriptor_pb2 import FileDescriptorProto, FileDescriptorSet
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import ProtoReflectionDescriptorDatabase

from quantserve.api.options import ChatOptions
from quantserve.errors import RankFailure
from quantserve.sampling import Sampling
from quantserve_proto import inference_pb2 as pb
from quantserve_proto import relay_pb2
from quantserve_proto.inference_pb2_grpc import InferenceStub
from quantserve_proto.relay_pb2 import RelayRequest, ResumeState
from quantserve_proto.relay_pb2_grpc import RelayStub
from tests.support.scripted import HELLO, eventually, scripted_server
from tests.support.tokenizers import save_tokenizer

Code = grpc.StatusCode


def refusal(call):
    with pytest.raises(grpc.RpcError) as raised:
        list(call)
    return raised.value


def merged(events):
    """What a client makes of a stream."""
    deltas = [event.delta for event in events if event.HasField("delta")]
    calls = [call for delta in deltas for call in delta.tool_calls]
    return {
        **{name: "".join(getattr(delta, name) for delta in deltas) for name in ("text", "reasoning", "finish_reason")},
        **{name: "".join(getattr(call, name) for call in calls) for name in ("id", "name", "arguments_json")},
        "tokens": [token for delta in deltas for token in delta.token_ids],
        "logprobs": [token for delta in deltas for token in delta.logprobs],
        "usage": events[-1],
    }


def test_the_stubs_are_current(tmp_path):
    root = Path(pb.__file__).parents[1]
    command = [sys.executable, "-m", "grpc_tools.protoc", f"-I{root}", f"--descriptor_set_out={tmp_path / 'set'}"]
    subprocess.run([*command, *sorted(root.glob("*/*.proto"))], check=True)
    compiled = FileDescriptorSet.FromString((tmp_path / "set").read_bytes()).file
    for source, module in zip(compiled, (pb, relay_pb2), strict=True):
        messages = [kind for outer in source.message_type for kind in (outer, *outer.nested_type)]
        for field in (field for message in messages for field in message.field):
            field.ClearField("json_name")
        assert source == FileDescriptorProto.FromString(module.DESCRIPTOR.serialized_pb), "run `make proto`"


@pytest.mark.parametrize("prompt", [{"prompt": "Hi"}, {"messages": HELLO}, {"token_ids": [5, 6]}])
def test_generate_takes_text_messages_or_ids(scripted, prompt):
    scripted.engine.say("Paris")
    events = list(InferenceStub(scripted.channel).Generate(pb.GenerateRequest(**prompt)))
    assert (events[0].start.model, events[0].start.resume_state) == ("tiny", b"")
    assert (merged(events)["text"], merged(events)["finish_reason"]) == ("Paris", "stop")
    assert events[-1].usage.completion_tokens == len(scripted.engine.script)


def test_the_other_calls_health_and_reflection(scripted):
    stub = InferenceStub(scripted.channel)
    ids = stub.Tokenize(pb.TokenizeRequest(prompt="a 🦊")).token_ids
    assert stub.Detokenize(pb.DetokenizeRequest(token_ids=ids)).text == "a 🦊"
    assert [model.name for model in stub.ListModels(pb.ListModelsRequest()).models] == ["tiny", "org/alias"]
    health = health_pb2_grpc.HealthStub(scripted.channel).Check(health_pb2.HealthCheckRequest())
    assert health.status == health_pb2.HealthCheckResponse.SERVING
    reflection = ProtoReflectionDescriptorDatabase(scripted.channel)
    assert [name for name in reflection.get_services() if "quantserve" in name] == ["quantserve.v1.Inference"]
    assert reflection.FindFileContainingSymbol("quantserve.v1.Inference").package == "quantserve.v1"


@pytest.mark.parametrize(
    ("fields", "code", "param"),
    [
        ({}, Code.INVALID_ARGUMENT, "prompt"),
        ({"prompt": "a", "token_ids": [1]}, Code.INVALID_ARGUMENT, "prompt"),
        ({"prompt": "a", "temperature": float("nan")}, Code.INVALID_ARGUMENT, "temperature"),
        ({"prompt": "a", "n": 0}, Code.INVALID_ARGUMENT, "n"),
        ({"prompt": "a", "json_schema": "[" * 10_000}, Code.INVALID_ARGUMENT, "response_format"),
        ({"prompt": "a", "json_schema": "{oops"}, Code.INVALID_ARGUMENT, "response_format"),
        ({"prompt": "a", "tools": [{"name": "f"}]}, Code.INVALID_ARGUMENT, "tools"),
        ({"messages": [{"role": "root"}]}, Code.INVALID_ARGUMENT, "messages[0].role"),
        ({"prompt": "a", "model": "🦊" * 4000}, Code.NOT_FOUND, "model"),
    ],
)
def test_bad_requests_get_the_matching_status(scripted, fields, code, param):
    error = refusal(InferenceStub(scripted.channel).Generate(pb.GenerateRequest(**fields)))
    assert (error.code(), dict(error.trailing_metadata())["error-param"]) == (code, param)


def test_a_cancelled_call_frees_its_request(scripted):
    scripted.engine.say("Hello", end="")
    call = InferenceStub(scripted.channel).Generate(pb.GenerateRequest(prompt="a"))
    next(call)
    assert scripted.engine.held
    call.cancel()
    eventually(lambda: not scripted.engine.held and not scripted.server.in_flight)


def break_off(scripted, request, tokens):
    """Fail a stream after so many tokens. Returns what was received, and the request that takes it up."""
    script, received = scripted.engine.script, []
    scripted.engine.script = [*script[:tokens], RankFailure("gone")]
    with pytest.raises(grpc.RpcError) as raised:
        received.extend(RelayStub(scripted.channel).Generate(RelayRequest(request=request)))
    assert raised.value.code() == Code.UNAVAILABLE
    scripted.engine.script = script
    progress = {0: {"token_ids": merged(received)["tokens"]}}
    return received, RelayRequest(request=request, resume_state=received[0].start.resume_state, progress=progress)


@pytest.mark.parametrize(
    ("fields", "said"),
    [
        ({"prompt": "Hi", "echo": True, "stop": ["STOP"], "logprobs": 1}, "a🦊 STO STOP no"),
        (
            {"messages": HELLO, "tools": [{"name": "f", "strict": True, "parameters_json": '{"type": "object"}'}]},
            '<think>é</think>\n\nOk <tool_call>\n{"name": "f", "arguments": {"a": "🦊"}}\n</tool_call>',
        ),
    ],
)
def test_a_stream_resumes_after_any_token_with_nothing_lost_or_repeated(scripted, fields, said):
    scripted.engine.say(said)
    request, relay = pb.GenerateRequest(**fields), RelayStub(scripted.channel)
    whole = merged(list(relay.Generate(RelayRequest(request=request))))
    for tokens in range(len(whole["tokens"])):
        before, resume = break_off(scripted, request, tokens)
        after = list(relay.Generate(resume))
        first, second = scripted.engine.requests[-2:]
        assert (second.sampling.seed, second.resumed) == (first.sampling.seed, whole["tokens"][:tokens])
        assert after[0].start == before[0].start
        joined = merged(before + after)
        assert len(joined["id"]) == len(whole["id"]) and joined | {"id": ""} == whole | {"id": ""}


def test_a_finished_choice_is_counted_and_not_run_again(scripted):
    scripted.engine.say("Paris")
    _, resume = break_off(scripted, pb.GenerateRequest(prompt="a"), 0)
    resume.request.n = 2
    resume.progress[0].MergeFrom(relay_pb2.Progress(token_ids=[5] * 10, finished=True))
    events = list(RelayStub(scripted.channel).Generate(resume))
    assert {event.delta.choice for event in events[1:-1]} == {1}
    assert events[-1].usage.completion_tokens == 10 + len(scripted.engine.script)


@pytest.mark.parametrize(
    ("edit", "code"),
    [
        ({"fingerprint": "other"}, Code.FAILED_PRECONDITION),
        ({"defaults": {"top_p": float("nan")}}, Code.INVALID_ARGUMENT),
        ({"defaults": {"temperature": -1}}, Code.INVALID_ARGUMENT),
        ({"prompt_ids": [10**6]}, Code.INVALID_ARGUMENT),
    ],
)
def test_an_edited_resume_state_is_checked_like_a_request(scripted, edit, code):
    scripted.engine.say("Paris")
    _, resume = break_off(scripted, pb.GenerateRequest(prompt="a"), 0)
    resume.resume_state += ResumeState(**edit).SerializeToString()
    assert refusal(RelayStub(scripted.channel).Generate(resume)).code() == code


def test_a_resume_state_may_lack_the_defaults_that_a_later_release_adds(scripted):
    scripted.engine.say("Paris")
    defaults = {"temperature": 0.5, "max_tokens": 9, "seed": 3}
    state = ResumeState(fingerprint="scripted", id="old", prompt_ids=[5, 6], defaults=defaults)
    resume = RelayRequest(request={"prompt": "a"}, resume_state=state.SerializeToString())
    assert merged(list(RelayStub(scripted.channel).Generate(resume)))["text"] == "Paris"
    request = scripted.engine.requests[-1]
    assert request.prompt == [5, 6]
    assert request.sampling == Sampling(**defaults, stop_token_ids=request.sampling.stop_token_ids)


def test_a_resume_state_cannot_reach_past_the_context(scripted):
    scripted.engine.say("Paris")
    _, resume = break_off(scripted, pb.GenerateRequest(prompt="a"), 0)
    resume.resume_state += ResumeState(defaults={"max_tokens": 10**6}).SerializeToString()
    list(RelayStub(scripted.channel).Generate(resume))
    request = scripted.engine.requests[-1]
    assert len(request.prompt) + request.sampling.max_tokens == scripted.engine.max_model_len


@pytest.mark.parametrize("max_tokens", [None, 4000])
@pytest.mark.parametrize(("room", "expected"), [(4000, 30), (20, 20), (10, 10), (4, 10), (-2, 10)])
def test_an_answer_goes_on_to_the_end_of_a_shorter_context(scripted, text_folder, max_tokens, room, expected):
    scripted.engine.say("x" * 29)
    request = pb.GenerateRequest(messages=HELLO, max_tokens=max_tokens, stop=["xy"], priority=-4)
    before, resume = break_off(scripted, request, 10)
    context = len(scripted.engine.requests[-1].prompt) + room
    with scripted_server(text_folder, max_model_len=context) as shorter:
        shorter.engine.script = scripted.engine.script
        joined = merged(before + list(RelayStub(shorter.channel).Generate(resume)))
        assert [request.priority for request in shorter.engine.requests] == ([-4] if room > 10 else [])
    assert joined["finish_reason"] == ("stop" if expected == 30 else "length")
    assert (joined["text"], joined["usage"].usage.completion_tokens) == ("x" * min(expected, 29), expected)


def test_the_first_replicas_defaults_and_flags_hold_on_the_second(tmp_path):
    save_tokenizer(tmp_path)
    (tmp_path / "generation_config.json").write_text('{"temperature": 5}')  # more than a client may ask for
    request = pb.GenerateRequest(messages=[{"role": "user", "content": "x" * 900}], tools=[{"name": "f"}])
    other_flags = ChatOptions(generation_config="vllm", enable_auto_tool_choice=False)
    limit = {"max_body_bytes": request.ByteSize()}
    with scripted_server(tmp_path, **limit) as first, scripted_server(tmp_path, other_flags, **limit) as second:
        for replica in (first, second):
            replica.engine.say("Paris")
        before, resume = break_off(first, request, 1)
        assert merged(before + list(RelayStub(second.channel).Generate(resume)))["text"] == "Paris"
        assert second.engine.requests[0].sampling == first.engine.requests[0].sampling
        resume.request.messages[0].content += "x"
        for call in (RelayStub(second.channel).Generate(resume), InferenceStub(first.channel).Generate(resume.request)):
            assert refusal(call).code() == Code.RESOURCE_EXHAUSTED


def test_a_tools_key_order_reaches_the_prompt(scripted):
    parameters = json.dumps({"properties": {"z": {}, "a": {}, "m": {}}})
    request = pb.TokenizeRequest(messages=HELLO, tools=[{"name": "f", "parameters_json": parameters}])
    assert parameters in scripted.tokenizer.decode(InferenceStub(scripted.channel).Tokenize(request).token_ids)
