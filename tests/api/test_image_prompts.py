"""An image's mark in each family's published template becomes the tokens that its own Processor writes."""

from types import SimpleNamespace

import grpc
import pytest
import tokenizers
import transformers as tf

from quantserve import Engine
from quantserve.api.options import ChatOptions
from quantserve.errors import InvalidRequest
from quantserve_proto import inference_pb2 as pb
from quantserve_proto.inference_pb2_grpc import InferenceStub
from quantserve_proto.relay_pb2 import RelayRequest
from quantserve_proto.relay_pb2_grpc import RelayStub
from tests.api.test_images import ask, data_url, picture
from tests.support import published
from tests.support.dialects import png_base64
from tests.support.fixtures import EXACT
from tests.support.scripted import scripted_server
from tests.support.seeing_models import save_seeing_model
from tests.support.threaded_ranks import plan_for
from tests.support.tiny_models import IMAGE_TOKEN, noise_image, save_tiny_model
from tests.support.tokenizers import END, save_tokenizer

# For each family: its template, its marks for an image by their roles, and its other marks.
FAMILIES = {
    "gemma3": (
        "gemma3",
        {"image_token": "<image_soft_token>", "boi_token": "<start_of_image>", "eoi_token": "<end_of_image>"},
        ["<start_of_turn>", "<end_of_turn>"],
    ),
    "gemma4": (
        "gemma4_v10",
        {"image_token": "<|image|>", "boi_token": "<|image>", "eoi_token": "<image|>"},
        ["<|turn>", "<turn|>", "<|channel>", "<channel|>"],
    ),
}
SIZES = [(84, 56), (20, 90), (50, 50)]
CONTENT = [{"type": "image"}, {"type": "image"}, {"type": "text", "text": "And this?"}, {"type": "image"}]


def save_gemma_tokenizer(folder, template, roles, marks):
    """As in Gemma's, a run of newlines is one token."""
    pieces = ["<unk>", *map(chr, range(32, 127)), *("\n" * count for count in range(1, 5))]
    pieces += [f"<unused{index}>" for index in range(len(pieces), IMAGE_TOKEN)]
    pieces += [*roles.values(), *marks, "<bos>", END]
    merges = [("\n", "\n"), ("\n\n", "\n\n"), ("\n\n", "\n")]
    inner = tokenizers.Tokenizer(tokenizers.models.BPE({piece: i for i, piece in enumerate(pieces)}, merges))
    inner.decoder = tokenizers.decoders.Fuse()
    inner.add_special_tokens(pieces[IMAGE_TOKEN:])
    tokenizer = tf.PreTrainedTokenizerFast(
        tokenizer_object=inner, bos_token="<bos>", eos_token=END, pad_token=END, extra_special_tokens=roles
    )
    tokenizer.chat_template = published.template(template)
    tokenizer.save_pretrained(folder)
    return tokenizer


class Gemma4Processor(tf.Gemma4Processor):
    """Less its parts for audio and video, which need torchvision."""

    def __init__(self, image_processor, tokenizer):
        self.image_processor, self.tokenizer, self.image_token_id = image_processor, tokenizer, IMAGE_TOKEN
        self.image_token, self.boi_token, self.eoi_token = (getattr(tokenizer, role) for role in FAMILIES["gemma4"][1])
        self.audio_token = self.boa_token = self.eoa_token = self.video_token = "<unused>"


@pytest.fixture(scope="module", params=FAMILIES)
def gemma(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp(request.param)
    seeing = save_seeing_model(folder, request.param)
    tokenizer = save_gemma_tokenizer(folder, *FAMILIES[request.param])
    if request.param == "gemma3":
        processor = tf.Gemma3Processor(seeing.processor, tokenizer, image_seq_length=16)
    else:
        processor = Gemma4Processor(seeing.processor, tokenizer)
    text = tokenizer.apply_chat_template(
        [{"role": "user", "content": CONTENT}], add_generation_prompt=True, tokenize=False
    )
    pictures = [[noise_image(*size) for size in SIZES]]
    [truth] = processor(images=pictures, text=text, add_special_tokens=False)["input_ids"]
    with scripted_server(folder, vision=plan_for(folder).vision, max_model_len=len(truth) + 8) as running:
        running.engine.say("ok")
        yield SimpleNamespace(**vars(running), folder=folder, truth=truth, roles=FAMILIES[request.param][1])


def messages():
    urls = iter(data_url(picture(size)) for size in SIZES)
    parts = [{"type": "image_url", "image_url": next(urls)} if each["type"] == "image" else each for each in CONTENT]
    return [{"role": "user", "content": parts}]


def test_the_prompt_is_the_processors(gemma):
    reply = gemma.http.post("/v1/chat/completions", json={"messages": messages()}).raise_for_status()
    request = gemma.engine.requests[-1]
    assert list(request.prompt) == gemma.truth
    assert reply.json()["usage"]["prompt_tokens"] == len(gemma.truth)
    shown = [place for image in request.images for place in range(image.start, image.start + image.length)]
    assert shown == [place for place, token in enumerate(gemma.truth) if token == IMAGE_TOKEN]
    assert gemma.http.post("/tokenize", json={"messages": messages()}).json()["tokens"] == gemma.truth


def test_a_resumed_request_is_not_expanded_twice(gemma):
    request = RelayRequest(request={"messages": [{"role": "user", "parts": [{"image_url": data_url(picture())}]}]})
    start, *_ = RelayStub(gemma.channel).Generate(request)
    request.resume_state = start.start.resume_state
    list(RelayStub(gemma.channel).Generate(request))
    first, second = gemma.engine.requests[-2:]
    assert first.id != second.id and first.prompt == second.prompt


def test_marks_that_a_user_types_stay_text(gemma):
    ask(gemma, data_url(picture()), text="".join(gemma.roles.values())).raise_for_status()
    request = gemma.engine.requests[-1]
    counts = [request.prompt.count(gemma.tokenizer.added[mark]) for mark in gemma.roles.values()]
    assert counts == [request.images[0].length, 1, 1]


def test_an_images_tokens_and_pixels_count_against_the_limits(gemma):
    reply = gemma.http.post("/v1/chat/completions", json={"messages": messages(), "max_tokens": 9})
    assert f"the prompt has {len(gemma.truth)}" in reply.json()["error"]["message"]
    vision = plan_for(gemma.folder).vision
    size = vision.images.resize(noise_image(84, 56)).nbytes
    with scripted_server(gemma.folder, ChatOptions(max_total_pixel_bytes=size - 1), vision) as running:
        assert f"take {size} bytes" in ask(running, data_url(picture())).json()["error"]["message"]


def test_a_sliver_is_refused_as_any_other_bad_image_is(gemma):
    error = ask(gemma, data_url(picture((600, 2)))).json()["error"]
    assert (error["param"], error["code"]) == ("messages", "invalid_image") and "Crop or pad" in error["message"]


def test_a_tokenizer_without_the_marks_is_named(tmp_path):
    save_seeing_model(tmp_path, "gemma3")
    save_tokenizer(tmp_path)
    with scripted_server(tmp_path, vision=plan_for(tmp_path).vision) as running:
        assert ask(running).status_code == 200
        assert "names no 'boi_token'" in ask(running, data_url(picture())).json()["error"]["message"]


def test_a_tower_that_is_not_run_is_refused_by_its_name_on_every_route(text_folder):
    url = data_url(picture())
    chat = {"messages": [{"role": "user", "content": [{"type": "image_url", "image_url": url}]}]}
    block = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": png_base64()}}
    anthropic = {"model": "tiny", "messages": [{"role": "user", "content": [block]}]}
    bodies = [
        ("/v1/chat/completions", chat),
        ("/v1/chat/completions", chat | {"stream": True}),
        ("/tokenize", chat),
        ("/v1/responses", {"input": [{"role": "user", "content": [{"type": "input_image", "image_url": url}]}]}),
        ("/v1/messages", anthropic | {"max_tokens": 5}),
        ("/v1/messages/count_tokens", anthropic),
    ]
    with scripted_server(text_folder, unserved_tower="Pixtral") as running:
        for path, body in bodies:
            reply = running.http.post(path, json=body)
            assert reply.status_code == 400 and "Pixtral vision tower" in reply.json()["error"]["message"], path
        request = pb.GenerateRequest(messages=[{"role": "user", "parts": [{"image_url": url}]}])
        with pytest.raises(grpc.RpcError, match="Pixtral vision tower") as refusal:
            list(InferenceStub(running.channel).Generate(request))
        assert refusal.value.code() == grpc.StatusCode.INVALID_ARGUMENT


@pytest.mark.parametrize(("kind", "tower"), [("mistral3", "Pixtral"), ("kimi_k25", "MoonViT")])
def test_the_engine_names_the_tower_too(tmp_path, kind, tower):
    save_tiny_model(tmp_path, kind, vocab_size=400, num_hidden_layers=1)
    save_tokenizer(tmp_path)
    with Engine(tmp_path, **EXACT, verify=False, max_num_seqs=1) as engine, pytest.raises(InvalidRequest, match=tower):
        engine.chat([messages()])
