"""The real SMG gateway preprocesses a picture for a tiny Qwen3-VL, and the answer is that of our own HTTP port."""

import json

import pytest
import transformers
from tokenizers import Tokenizer

from tests.grpc_worker.checkpoints import DECODER, ROUNDING, save
from tests.grpc_worker.clients import engine, gateway
from tests.servers import model_folder
from tests.workers.images.test_chat import noise, url_of

TEMPLATE = (
    "{% for message in messages %}{% for part in message['content'] %}"
    "{% if part['type'] == 'text' %}{{ part['text'] }}{% else %}<|image_pad|>{% endif %}{% endfor %}{% endfor %}"
)


def write_checkpoint(folder):
    text = DECODER | {"vocab_size": 49216, "rope_parameters": {"rope_type": "default", "mrope_section": [4, 2, 2]}}
    vision = {"hidden_size": 32, "intermediate_size": 48, "depth": 1, "num_heads": 2, "out_hidden_size": 72}
    vision |= {"deepstack_visual_indexes": [0], "num_position_embeddings": 16}
    config = transformers.Qwen3VLConfig(text_config=text, vision_config=vision, image_token_id=49152)
    save(transformers.Qwen3VLForConditionalGeneration(config), folder, model_folder())
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_special_tokens(["<|image_pad|>"])
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"chat_template": TEMPLATE, "eos_token": "<|im_end|>"}))
    transformers.Qwen2VLImageProcessorPil(patch_size=16).save_pretrained(folder)


def test_a_picture_gives_the_same_answer_through_the_gateway(tmp_path):
    def ask(server, picture):
        content = [{"type": "image_url", "image_url": {"url": url_of(picture)}}, {"type": "text", "text": "Well?"}]
        body = {"messages": [{"role": "user", "content": content}], "temperature": 0, "logprobs": True}
        answer = server.call(
            "/v1/chat/completions", body | {"model": str(tmp_path), "max_tokens": 1, "top_logprobs": 1}
        )
        return answer["usage"]["prompt_tokens"], answer["choices"][0]["logprobs"]["content"][0]["logprob"]

    write_checkpoint(tmp_path)
    picture = noise(128, 64)  # neither has to resize it
    with (
        engine("--num-threads", 1, model=tmp_path) as server,
        gateway("--worker-urls", f"grpc://{server.target}") as front,
    ):
        assert ask(front, picture) == pytest.approx(ask(server, picture), abs=ROUNDING / 10)
        assert ask(front, picture.rotate(180)) != pytest.approx(ask(server, picture), abs=ROUNDING / 10)
