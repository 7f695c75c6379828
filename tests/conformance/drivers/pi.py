"""Pi: print mode, and RPC mode for compaction and for going back in the session's tree."""

import json
import shlex

from tests.conformance import programs
from tests.conformance.driver import AgentFailed, Traceless
from tests.conformance.model import Call, Say
from tests.conformance.programs import PROBE, NpmDriver
from tests.conformance.wires import chat

_FLAGS = ["--offline", "--provider", "mock", "--model", "mock"]
# What /tree does in the interactive program is open to other modes only through an extension.
_UNDO_EXTENSION = """
export default (pi) => pi.registerCommand("undo", {
  handler: async (_, context) => {
    const prompts = context.sessionManager.getBranch().filter((e) => e.message?.role === "user");
    await context.navigateTree(prompts.at(-1).id, { summarize: false });
  },
});
"""


class Pi(NpmDriver):
    name = agent = "pi"
    package = "@earendil-works/pi-coding-agent"
    wires = (chat,)
    traceless = (
        Traceless(
            "The end of a transcript",
            "What is left is the file as it once was, or as a kill in mid-write leaves it.",
            ("cut", "older", "line-dropped"),
            "*/sessions/*.jsonl",
            lambda damage, _: damage.is_last,
        ),
    )

    def directory(self, machine, run):
        return machine.home / ".pi/agent"

    def make(self, machine, model, run, keep_older):
        model.reset(_answer)
        home, environment = self.directory(machine, run), self._set_up(machine, model)
        (home / "settings.json").write_text(json.dumps({"compaction": {"keepRecentTokens": 1}}))
        pi = ["pi", *_FLAGS]

        def start(*words):
            output = programs.succeed(machine, [*pi, "--mode", "json", *words], environment)
            return json.loads(output.splitlines()[0])["id"]

        sessions = {
            "branched": start("job alpha tool"),
            "compacted": start("job bravo tool", "job charlie"),
            "killed": start("job delta"),
        }
        keep_older()
        extension = machine.tmp / "undo.js"
        extension.write_text(_UNDO_EXTENSION)
        steps = {
            "branched": ["job undone", "/undo", "job kept"],
            "compacted": ["/compact", "job later"],
        }
        for label, prompts in steps.items():
            rpc = [*pi, "--mode", "rpc", "-e", extension, "--session", sessions[label]]
            with programs.json_lines(machine, rpc, environment) as lines:
                for prompt in prompts:
                    _send(lines, prompt)
        sessions["forked"] = start("--fork", sessions["branched"], "job forked")
        stall = [*pi, "--session", sessions["killed"], "-p", "job echo stall"]
        programs.kill_in_tool_call(machine, stall, environment)
        (home / "models.json").unlink()
        return sessions

    def start(self, machine, model, run):
        model.reset(_answer)
        words = ["pi", *_FLAGS, "--mode", "json", "job bystander"]
        output = programs.succeed(machine, words, self._set_up(machine, model))
        return json.loads(output.splitlines()[0])["id"]

    def resume(self, machine, model, run, session, command=None):
        environment = self._set_up(machine, model)
        transcripts = self.directory(machine, run).glob(f"sessions/*/*_{session}.jsonl")
        line = command or shlex.join(["pi", "--session", str(next(transcripts, session))])
        line += f" {shlex.join(_FLAGS)} -p {PROBE}"
        programs.run_pasted(machine, line, environment, printed=command)
        return model.history()

    def sessions_to_try(self, damage, sessions):
        return [label for label, id in sessions.items() if id in damage.path] or ["killed"]

    def _set_up(self, machine, model):
        provider = {
            "baseUrl": f"{model.url}/v1",
            "api": "openai-completions",
            "apiKey": "none",
            "models": [{"id": "mock"}],
        }
        home = self.directory(machine, None)
        home.mkdir(parents=True, exist_ok=True)
        (home / "models.json").write_text(json.dumps({"providers": {"mock": provider}}))
        return self.environment(machine, PI_TELEMETRY=0, PI_SKIP_VERSION_CHECK=1)


def _send(lines, prompt):
    is_compact = prompt == "/compact"
    lines.send({"type": "compact"} if is_compact else {"type": "prompt", "message": prompt})
    answer = lines.until("type", "response")
    if not answer["success"]:
        raise AgentFailed(f"{prompt}: {answer['error']}")
    if not prompt.startswith("/"):
        lines.until("type", "agent_settled")


def _answer(request):
    if not request.tools:
        return Say("A summary of the work.")
    name = programs.job(request)
    if request.step == 0 and "tool" in request.prompt:
        return Call("bash", {"command": f"echo result of {name}"})
    if "stall" in request.prompt:
        return Call("bash", {"command": programs.STALLING_COMMAND})
    return Say(f"Finished {name}.")


DRIVERS = [Pi()]
