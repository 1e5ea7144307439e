"""/v1/models, and /v1/models/{model}."""

import msgspec

from tailrace.ipc.fingerprint import fingerprint
from tailrace.workers.job import Call, Context, Reply
from tailrace.workers.protocols.openai.fields import model_name


def models(call: Call, context: Context) -> Reply:
    shared = {"object": "model", "created": call.created, "owned_by": "tailrace", "root": context.settings.model}
    shared["max_model_len"], shared["task"] = context.model.max_model_len, context.model.task
    templates = [context.tokenizer.template_for(with_tools) for with_tools in (False, True)]
    shared["fingerprint"] = fingerprint(context.settings, context.model, templates)
    names = context.settings.model_names
    cards = {name: {"id": name, **shared} for name in names}
    for name, folder in context.adapters.items():
        cards[name] = {"id": name, **shared, "root": folder, "parent": names[0]}
        cards[name]["fingerprint"] = fingerprint(context.settings, context.model, templates, folder)
    if asked := call.headers.get("model"):
        return Reply(msgspec.json.encode(cards[model_name(asked, context)]))
    return Reply(msgspec.json.encode({"object": "list", "data": list(cards.values())}))
