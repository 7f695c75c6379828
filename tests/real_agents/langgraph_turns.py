"""A LangGraph application: `DATABASE KIND THREAD STEP...`.

KIND is plain, encrypted, delta, or delta-exit, which saves only when a turn ends. A step is a
prompt, or one of /compact, /undo, /pause and /finish, which completes an unfinished turn.
MODEL_URL names the mock's chat completions.
"""

import json
import os
import signal
import sqlite3
import sys
from contextlib import closing
from typing import Annotated, TypedDict
from urllib.request import Request, urlopen

from langchain_core.messages import convert_to_messages, convert_to_openai_messages
from langgraph.channels.delta import DeltaChannel
from langgraph.checkpoint.serde.encrypted import EncryptedSerializer
from langgraph.checkpoint.sqlite import SqliteSaver
from langgraph.graph import END, START, StateGraph
from langgraph.graph.message import add_messages
from langgraph.types import Command, Overwrite, interrupt

KEY = b"guards-nothing-!"
MOST_INTERRUPTS = 3


def extend(messages, writes):
    return messages + [message for write in writes for message in convert_to_messages(write)]


def ask_model(state):
    body = json.dumps({"model": "mock", "messages": convert_to_openai_messages(state["messages"])})
    with urlopen(Request(os.environ["MODEL_URL"], body.encode())) as response:
        message = json.load(response)["choices"][0]["message"]
    return {"messages": convert_to_messages([{"content": ""} | message])}


def after_model(state):
    return "tools" if state["messages"][-1].tool_calls else END


def build(kind, saver):
    channel = DeltaChannel(extend, snapshot_frequency=5) if "delta" in kind else add_messages
    state_type = TypedDict("State", {"messages": Annotated[list, channel]})  # noqa: UP013

    def approve(_):
        return {"messages": [("assistant", f"approved: {interrupt('Go on?')}")]}

    helper = StateGraph(state_type).add_sequence([("model", ask_model), ("approve", approve)])
    helper = helper.add_edge(START, "model").compile()

    def use_tool(state):
        (call,) = state["messages"][-1].tool_calls
        if call["name"] == "helper":
            done = helper.invoke({"messages": [("user", call["args"]["input"])]})
            result = " / ".join(message.content for message in done["messages"])
        else:
            if call["args"]["text"] == "die" and "MORTAL" in os.environ:
                os.kill(os.getpid(), signal.SIGKILL)
            result = f"noted {call['args']['text']}"
        return {"messages": [{"role": "tool", "content": result, "tool_call_id": call["id"]}]}

    graph = StateGraph(state_type).add_node("model", ask_model).add_node("tools", use_tool)
    graph.add_edge(START, "model").add_edge("tools", "model")
    return graph.add_conditional_edges("model", after_model).compile(saver)


def main(database, kind, thread, *steps):
    serde = EncryptedSerializer.from_pycryptodome_aes(key=KEY) if kind == "encrypted" else None
    config = {"configurable": {"thread_id": thread}}
    durability = "exit" if kind == "delta-exit" else "sync"
    with closing(sqlite3.connect(database, check_same_thread=False)) as connection:
        graph, start = build(kind, SqliteSaver(connection, serde=serde)), config
        for step in steps:
            if step == "/pause":
                os.kill(os.getpid(), signal.SIGSTOP)
            elif step == "/compact":
                summary = convert_to_messages([("user", "Summary of the earlier turns")])
                summary += ask_model({"messages": summary})["messages"]
                graph.update_state(config, {"messages": Overwrite(summary)}, as_node="model")
            elif step == "/undo":  # The next prompt forks from the end of the turn before last.
                start = [old.config for old in graph.get_state_history(config) if not old.next][1]
            elif step == "/finish":
                for _ in range(MOST_INTERRUPTS):
                    if (now := graph.get_state(config)).next:
                        answer = Command(resume="yes") if now.interrupts else None
                        graph.invoke(answer, config, durability=durability)
            else:
                graph.invoke({"messages": [("user", step)]}, start, durability=durability)
                start = config


main(*sys.argv[1:])
