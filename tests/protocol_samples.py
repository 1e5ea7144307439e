"""A request for each route that uses as many of its fields as can go together."""

SCHEMA = {"type": "object", "properties": {"bed": {"type": "string", "enum": ["a"]}}, "required": ["bed"]}
FUNCTION = {"name": "water", "description": "Waters a bed", "parameters": SCHEMA}
CALL = {"id": "call_1", "type": "function", "function": {"name": "water", "arguments": '{"bed": "a"}'}}
CHAT = {
    "messages": [
        {"role": "system", "content": [{"type": "text", "text": "Be brief"}]},
        {"role": "assistant", "content": None, "reasoning_content": "Hm", "tool_calls": [CALL]},
        {"role": "tool", "tool_call_id": "call_1", "content": "Done"},
    ],
    "tools": [{"type": "function", "function": FUNCTION}],
}
TAG = {"type": "tag", "begin": "<a>", "content": {"type": "json_schema", "json_schema": SCHEMA}, "end": "</a>"}
FORMAT = {
    "type": "sequence",
    "elements": [
        {"type": "or", "elements": [{"type": "const_string", "value": "a"}, {"type": "regex", "pattern": "b"}]},
        {"type": "triggered_tags", "triggers": ["<a"], "tags": [TAG], "at_least_one": True},
    ],
}
RESPONSES = {
    "instructions": "Be brief",
    "input": [
        {"type": "message", "role": "user", "content": [{"type": "input_text", "text": "Hi"}]},
        {"type": "reasoning", "summary": [], "content": [{"type": "reasoning_text", "text": "Hm"}]},
        {"type": "function_call", "call_id": "call_1", "name": "water", "arguments": "{}"},
        {"type": "function_call_output", "call_id": "call_1", "output": [{"type": "input_text", "text": "Done"}]},
    ],
    "tools": [
        {"type": "function", **FUNCTION},
        {"type": "custom", "name": "patch", "format": {"type": "text"}},
        {"type": "namespace", "name": "garden", "description": "", "tools": [{"type": "function", **FUNCTION}]},
    ],
    "tool_choice": {"type": "function", "name": "water"},
    "reasoning": {"effort": "low"},
}
MESSAGES = {
    "system": [{"type": "text", "text": "Be brief"}],
    "messages": [
        {"role": "user", "content": "Hi"},
        {
            "role": "assistant",
            "content": [
                {"type": "thinking", "thinking": "Hm", "signature": ""},
                {"type": "tool_use", "id": "call_1", "name": "water", "input": {"bed": "a"}},
            ],
        },
        {
            "role": "user",
            "content": [{"type": "tool_result", "tool_use_id": "call_1", "content": [{"type": "text", "text": "Ok"}]}],
        },
    ],
    "tools": [{"name": "water", "input_schema": SCHEMA}],
    "tool_choice": {"type": "any", "disable_parallel_tool_use": True},
    "thinking": {"type": "enabled", "budget_tokens": 1024},
}
LMI = {"max_new_tokens": 3, "details": True, "top_n_tokens": 1, "stop_sequences": ["x"], "return_full_text": True}
SAMPLES = [
    ("/v1/chat/completions", CHAT | {"tool_choice": "required", "max_tokens": 3, "logprobs": True, "stream": True}),
    ("/v1/chat/completions", CHAT | {"response_format": {"type": "structural_tag", "format": FORMAT}, "max_tokens": 3}),
    ("/v1/completions", {"prompt": [[300], [301]], "n": 2, "echo": True, "logprobs": 1, "logit_bias": {"5": 1}}),
    ("/v1/responses", RESPONSES | {"stream": True, "max_output_tokens": 16}),
    ("/v1/responses/input_tokens", RESPONSES),
    ("/v1/messages", MESSAGES | {"stream": True, "max_tokens": 2000, "stop_sequences": ["Dry"]}),
    ("/v1/messages/count_tokens", MESSAGES),
    ("/tokenize", CHAT),
    ("/detokenize", {"tokens": [300, 301]}),
    ("/invocations", {"inputs": "Hi", "parameters": LMI, "stream": True}),
    ("generate", {"prompt": [300], "max_tokens": 3, "logprobs": 1, "stop": ["x"], "n": 2, "stream": True}),
]
