"""OpenAI's chat completions API."""

import json

from tests.conformance.model import Call, Item, Request


def handles(path):
    return path.endswith("/chat/completions")


def parse(path, body):
    items = [item for message in body["messages"] for item in _items(message)]
    functions = (tool["function"] for tool in body.get("tools") or [])
    return Request(path, body, items, {each["name"]: each.get("parameters") for each in functions})


def _items(message):
    content = message.get("content") or ""
    if not isinstance(content, str):
        content = "\n".join(part.get("text") or json.dumps(part) for part in content)
    role = message["role"]
    if role == "tool":
        yield Item("result", content, message.get("tool_call_id"))
    elif content:
        yield Item("system" if role == "developer" else role, content)
    for call in message.get("tool_calls") or []:
        yield Item("call", call["function"]["arguments"], call["id"], call["function"]["name"])


def render(request, reply):
    if isinstance(reply, Call):
        function = {"name": reply.name, "arguments": json.dumps(reply.arguments)}
        call = {"index": 0, "id": reply.id, "type": "function", "function": function}
        message, finish = {"role": "assistant", "tool_calls": [call]}, "tool_calls"
    else:
        message, finish = {"role": "assistant", "content": reply.text}, "stop"
    head = {"id": "mock", "created": 0, "model": request.body.get("model")}
    usage = {
        "prompt_tokens": reply.tokens,
        "completion_tokens": 10,
        "total_tokens": reply.tokens + 10,
    }
    if not request.body.get("stream"):
        choice = {"index": 0, "message": message, "finish_reason": finish}
        whole = head | {"object": "chat.completion", "choices": [choice], "usage": usage}
        return "application/json", json.dumps(whole)
    head["object"] = "chat.completion.chunk"
    chunks = [
        head | {"choices": [{"index": 0, "delta": message}]},
        head | {"choices": [{"index": 0, "delta": {}, "finish_reason": finish}], "usage": usage},
    ]
    events = [*map(json.dumps, chunks), "[DONE]"]
    return "text/event-stream", "".join(f"data: {event}\n\n" for event in events)
