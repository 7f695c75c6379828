"""OpenAI's Responses API, streamed."""

import json
import os

from tests.conformance.model import Call, Item, Request


def handles(path):
    return path.endswith("/responses")


def parse(path, body):
    tools = {tool.get("name"): tool.get("parameters") for tool in body.get("tools") or []}
    return Request(path, body, [_item(each) for each in body["input"]], tools)


def _item(item):
    kind = item.get("type", "message")
    if kind.endswith("_call"):
        arguments = item.get("arguments") or item.get("input", "")
        return Item("call", arguments, item.get("call_id"), item.get("name"))
    if kind.endswith("_call_output"):
        return Item("result", _text(item["output"]), item.get("call_id"))
    if kind == "message":
        role = "system" if item["role"] == "developer" else item["role"]
        return Item(role, _text(item["content"]))
    return Item(kind, json.dumps(item))


def _text(content):
    if isinstance(content, str):
        return content
    return "\n".join(part.get("text") or json.dumps(part) for part in content)


def render(request, reply):
    key = os.urandom(6).hex()
    if isinstance(reply, Call):
        call = {"call_id": reply.id, "name": reply.name, "arguments": json.dumps(reply.arguments)}
        item = {"type": "function_call"} | call | reply.extra
    else:
        content = [{"type": "output_text", "text": reply.text}]
        item = {"type": "message", "role": "assistant", "id": f"msg_{key}", "content": content}
    usage = {"input_tokens": reply.tokens, "output_tokens": 10, "total_tokens": reply.tokens + 10}
    events = [
        {"type": "response.created", "response": {"id": f"resp_{key}"}},
        {"type": "response.output_item.done", "item": item},
        {"type": "response.completed", "response": {"id": f"resp_{key}", "usage": usage}},
    ]
    stream = "".join(f"event: {event['type']}\ndata: {json.dumps(event)}\n\n" for event in events)
    return "text/event-stream", stream
