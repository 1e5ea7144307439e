"""/v1/models, and /v1/models/{model}."""

import msgspec

from tailrace.workers.job import Call, Context, Reply
from tailrace.workers.protocols.openai.fields import model_name


def models(call: Call, context: Context) -> Reply:
    shared = {"object": "model", "created": call.created, "owned_by": "tailrace", "root": context.settings.model}
    shared["max_model_len"] = context.model.max_model_len
    if asked := call.headers.get("model"):
        return Reply(msgspec.json.encode({"id": model_name(asked, context), **shared}))
    listed = [{"id": name, **shared} for name in context.settings.model_names]
    return Reply(msgspec.json.encode({"object": "list", "data": listed}))
