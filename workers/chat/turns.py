"""Turns for protocols whose histories are freer than chat templates allow.

Agents put system messages anywhere, and send several of one role in a row. Some templates raise on that, some leave
the message out, and some move it to the top, where each new one would undo the prefix cache.
"""

from collections.abc import Sequence
from functools import lru_cache

from tailrace.workers.chat.conversation import (
    CalledFunction,
    ContentPart,
    Conversation,
    Json,
    Message,
    ToolCall,
    text_part,
)
from tailrace.workers.chat.template import render
from tailrace.workers.job import Context
from tailrace.workers.preparing import pause
from tailrace.workers.text.tokenizer import Tokenizer

_EARLIER, _PROBE = "an earlier message", "a probe of the template"
_QUESTION = Message("user", "a question")
_CALL = Message("assistant", tool_calls=[ToolCall(CalledFunction("probe", {}), "123456789")])
# By role, the shortest conversation that ends with a message of that role.
_OPENINGS = {
    None: [],
    "system": [Message("system", _EARLIER)],
    "developer": [Message("developer", _EARLIER)],
    "user": [Message("user", _EARLIER)],
    "assistant": [_QUESTION, Message("assistant", _EARLIER)],
    "tool": [_QUESTION, _CALL, Message("tool", _EARLIER, tool_call_id="123456789")],
}
_EFFORTS = ("minimal", "low", "medium", "high", "xhigh", "max")
_probed: dict[tuple[str | None, str | None, str], bool] = {}  # by the template's source and the two roles


def add_to_assistant_turn(
    messages: list[Message],
    reasoning: str | None = None,
    parts: Sequence[ContentPart] = (),
    call: ToolCall | None = None,
) -> None:
    """Reasoning, text and calls that follow one another were one turn when the model wrote them."""
    if not messages or messages[-1].role != "assistant":
        messages.append(Message("assistant"))
    turn = messages[-1]
    if reasoning:
        turn.reasoning_content = f"{turn.reasoning_content}\n{reasoning}" if turn.reasoning_content else reasoning
    if parts:
        turn.extend(parts)
    if call is not None:
        turn.tool_calls = turn.tool_calls or []
        turn.tool_calls.append(call)


def fit_to_template(messages: list[Message], context: Context) -> list[Message]:
    """A message that the template cannot show in its place joins the one before it, or else becomes the user's."""
    fitted: list[Message] = []
    for message in messages:
        pause()
        previous = fitted[-1].role if fitted else None
        if message.role in ("assistant", "tool") or _shows_in_place(previous, message.role, context):
            fitted.append(message)
        elif previous in (None, "assistant") or (message.role == "user" and previous in ("system", "developer")):
            fitted.append(Message("user", message.content))
        else:
            fitted[-1].extend([text_part(""), *message.parts])  # parts are joined by line breaks: this adds a second
    return fitted


def fit_effort(conversation: Conversation, context: Context) -> Conversation:
    """Agents send an effort whatever the model, so one that the template refuses becomes the nearest that it takes."""
    tokenizer, effort = context.tokenizer, conversation.reasoning_effort
    if effort is None and (conversation.chat_template_kwargs or {}).get("enable_thinking"):
        template = tokenizer.template_for(with_tools=bool(conversation.tools)) or ""
        if "reasoning_effort" in template and "enable_thinking" not in template:  # it has no other switch
            effort = "medium"
    if effort in _EFFORTS:
        place = _EFFORTS.index(effort)
        nearest = sorted(_EFFORTS, key=lambda each: abs(_EFFORTS.index(each) - place - 0.25))  # a tie goes up
        conversation.reasoning_effort = next((each for each in nearest if _takes_effort(tokenizer, each)), None)
    elif effort == "none" and not _takes_effort(tokenizer, effort):
        conversation.reasoning_effort = None
        conversation.chat_template_kwargs = {"enable_thinking": False} | (conversation.chat_template_kwargs or {})
    return conversation


@lru_cache(maxsize=64)
def _takes_effort(tokenizer: Tokenizer, effort: str) -> bool:
    variables: Json = {"reasoning_effort": effort, "enable_thinking": effort != "none", "add_generation_prompt": True}
    try:
        tokenizer.render_chat([{"role": "user", "content": _PROBE}], None, **variables)
    except ValueError:
        return False
    return True


def _shows_in_place(previous: str | None, role: str, context: Context) -> bool:
    key = (context.tokenizer.template_for(with_tools=False), previous, role)
    if key not in _probed:
        messages = [*_OPENINGS[previous], Message(role, _PROBE)]
        if not any(message.role == "user" for message in messages):  # some templates insist on one
            messages.append(_QUESTION)
        messages += [Message("assistant", "an answer"), _QUESTION]  # one that counts turns may fail only on these
        try:
            text = render(Conversation(messages=messages), 0, context)
        except ValueError:
            text = ""
        _probed[key] = text.find(_PROBE) > text.find(_EARLIER)
    return _probed[key]
