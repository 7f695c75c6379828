"""The Gemini API's generateContent, streamed or not, and countTokens."""

import json

from tests.conformance.model import Call, Item, Request


def handles(path):
    return any(
        f":{method}" in path
        for method in ("generateContent", "streamGenerateContent", "countTokens")
    )


def parse(path, body):
    contents = body.get("contents") or []
    items = [_item(each.get("role"), part) for each in contents for part in each.get("parts") or []]
    functions = (
        each for tool in body.get("tools") or [] for each in tool.get("functionDeclarations") or []
    )
    tools = {each["name"]: each.get("parametersJsonSchema") for each in functions}
    return Request(path, body, items, tools)


def _item(role, part):
    # The API pairs a call and its result by the tool's name.
    if call := part.get("functionCall"):
        return Item("call", json.dumps(call.get("args")), call["name"], call["name"])
    if result := part.get("functionResponse"):
        return Item("result", json.dumps(result.get("response")), result["name"])
    return Item("assistant" if role == "model" else "user", part.get("text", json.dumps(part)))


def render(request, reply):
    if ":countTokens" in request.path:
        return "application/json", json.dumps({"totalTokens": reply.tokens})
    if isinstance(reply, Call):
        part = {"functionCall": {"name": reply.name, "args": reply.arguments}}
    else:
        part = {"text": reply.text}
    usage = {
        "promptTokenCount": reply.tokens,
        "candidatesTokenCount": 10,
        "totalTokenCount": reply.tokens + 10,
    }
    candidate = {"content": {"role": "model", "parts": [part]}, "finishReason": "STOP"}
    text = json.dumps({"candidates": [candidate], "usageMetadata": usage})
    if ":streamGenerateContent" in request.path:
        return "text/event-stream", f"data: {text}\n\n"
    return "application/json", text
