"""OpenAI's own client against a real server."""

from typing import Literal

import openai
import pydantic
import pytest

from tests.servers import SMALL, serve
from tests.workers.protocols.openai.answers import HELLO, TOOLS, steps_of

SAID = '<think>Dry 🦉.</think>Now.<tool_call>{"name": "water", "arguments": {"bed": "north"}}</tool_call>'


pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # the client's word for /v1/completions


class Place(pydantic.BaseModel):
    city: str


class Weather(pydantic.BaseModel):
    place: Place
    unit: Literal["c", "f"]


@pytest.fixture(scope="module")
def client():
    flags = ("--tool-call-parser", "hermes", "--reasoning-parser", "deepseek_r1", "--enable-auto-tool-choice")
    with (
        serve(*flags, trace=[steps_of(SAID, 2)]) as server,
        openai.OpenAI(base_url=f"{server.url}/v1", api_key="none") as client,
    ):
        yield client


def test_a_tool_call_is_the_same_whole_and_gathered_by_the_client_and_goes_back_as_history(client):
    asked = {"model": client.models.list().data[0].id, "messages": HELLO, "tools": TOOLS, "logprobs": True}
    whole = client.chat.completions.create(**asked)
    openai.types.chat.ChatCompletion.model_validate(whole.to_dict())
    with client.chat.completions.stream(**asked) as stream:
        gathered = stream.get_final_completion()
    for [choice] in (whole.choices, gathered.choices):
        message, [call] = choice.message, choice.message.tool_calls
        assert (message.reasoning_content, message.content, choice.finish_reason) == ("Dry 🦉.", "Now.", "tool_calls")
        assert (call.function.name, call.function.arguments) == ("water", '{"bed": "north"}')
        assert len(choice.logprobs.content) == whole.usage.completion_tokens
        history = [*HELLO, message, {"role": "tool", "tool_call_id": call.id, "content": "done"}]
        assert (
            client.chat.completions.create(**asked | {"messages": history}).usage.prompt_tokens
            > whole.usage.prompt_tokens
        )


def test_completions_stream(client):
    chunks = client.completions.create(model=SMALL, prompt="Hi", max_tokens=99, stream=True)
    assert "".join(chunk.choices[0].text for chunk in chunks) == SAID


def test_refusals_are_the_clients_own_exceptions(client):
    with pytest.raises(openai.BadRequestError, match="temperature") as refusal:
        client.chat.completions.create(model=SMALL, messages=HELLO, temperature=-1, stream=True)
    assert refusal.value.type == "invalid_request_error"
    with pytest.raises(openai.NotFoundError, match="does not exist"):
        client.completions.create(model="other", prompt="Hi")


def test_a_real_model_fills_a_pydantic_schema_and_makes_a_tool_round_trip():
    question = [{"role": "user", "content": "What is the weather in Paris?"}]
    asked = {"model": SMALL, "temperature": 0, "max_tokens": 80}
    with serve() as server, openai.OpenAI(base_url=f"{server.url}/v1", api_key="none") as client:
        parse, tools = client.chat.completions.parse, [openai.pydantic_function_tool(Weather)]
        assert (
            parse(**asked, messages=question, response_format=Weather).choices[0].message.parsed.place.city == "Paris"
        )

        [choice] = parse(**asked, messages=question, tools=tools, tool_choice="required").choices
        [call] = choice.message.tool_calls
        assert (choice.finish_reason, call.function.parsed_arguments.place.city) == ("tool_calls", "Paris")

        history = [*question, choice.message, {"role": "tool", "tool_call_id": call.id, "content": "sunny"}]
        assert "sunny" in parse(**asked, messages=history, tools=tools).choices[0].message.content
