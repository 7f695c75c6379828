"""Run examples/openai_agents_chat.py with a model that says which prompts it was given."""

import asyncio
import sys
from pathlib import Path

from agents import Model, ModelResponse, Usage, set_tracing_disabled
from openai.types.responses import ResponseOutputMessage, ResponseOutputText

from examples.openai_agents_chat import chat


class Scripted(Model):
    async def get_response(self, system_instructions, input, *args, **kwargs):
        heard = " + ".join(item["content"] for item in input if item.get("role") == "user")
        text = ResponseOutputText(type="output_text", text=f"heard {heard}", annotations=[])
        message = ResponseOutputMessage(
            id="m", type="message", role="assistant", status="completed", content=[text]
        )
        return ModelResponse(output=[message], usage=Usage(), response_id=None)

    def stream_response(self, *args, **kwargs):
        raise NotImplementedError


set_tracing_disabled(True)
asyncio.run(chat(Path(sys.argv[1]), sys.argv[2], sys.argv[3:], Scripted()))
