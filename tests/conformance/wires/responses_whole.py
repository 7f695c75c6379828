"""OpenAI's Responses API without streaming, and its endpoint that compacts a history."""

import json

from tests.conformance.model import Call
from tests.conformance.wires import responses

parse = responses.parse


def handles(path):
    return path.endswith(("/responses", "/responses/compact"))


def render(request, reply):
    if request.path.endswith("/compact"):
        prompts = [item for item in request.body["input"] if item.get("role") == "user"]
        output = [*prompts, {"type": "compaction", "encrypted_content": reply.text}]
    elif isinstance(reply, Call):
        call = {"call_id": reply.id, "name": reply.name, "arguments": json.dumps(reply.arguments)}
        output = [{"type": "function_call"} | call]
    else:
        content = [{"type": "output_text", "text": reply.text, "annotations": []}]
        message = {"type": "message", "id": f"msg_{len(request.items)}", "role": "assistant"}
        output = [message | {"status": "completed", "content": content}]
    return "application/json", json.dumps({"id": "mock", "status": "completed", "output": output})
