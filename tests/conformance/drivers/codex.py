"""Codex: `codex exec`, and its app server for reverts, forks and compaction."""

import re
import shlex

from tests.conformance import programs
from tests.conformance.driver import AgentFailed
from tests.conformance.model import Call, Say
from tests.conformance.programs import PROBE, NpmDriver
from tests.conformance.wires import responses

_SWITCHED_OFF = ("plugins", "apps", "shell_snapshot", "daemon_auto_start")
# Codex writes these afresh when they are missing or out of date, so they are not history.
_INJECTED = "user: <environment_context>"


class Codex(NpmDriver):
    name = agent = "codex"
    package = "@openai/codex"
    wires = (responses,)

    def directory(self, machine, run):
        return machine.home / ".codex"

    def make(self, machine, model, run, keep_older):
        model.reset(_answer)
        self.directory(machine, run).mkdir()
        codex, environment = ["codex", *_settings(model)], self.environment(machine)
        execute = [*codex, "exec", "--skip-git-repo-check"]

        def start(prompt):
            output = programs.succeed(machine, [*execute, prompt], environment)
            return re.search(r"session id: (\S+)", output)[1]

        threads = {
            "delegating": start("job alpha tool"),
            "reverted": start("job bravo"),
            "compacted": start("job charlie"),
            "killed": start("job delta"),
        }
        keep_older()
        delegate = [*execute, "resume", threads["delegating"], "job echo delegate"]
        programs.succeed(machine, delegate, environment)
        with programs.json_lines(machine, [*codex, "app-server"], environment) as lines:
            server = _AppServer(lines)
            server.revert(threads["reverted"])
            threads["forked"] = server.fork(threads["reverted"])
            server.turn(threads["reverted"], "job foxtrot")
            server.compact(threads["compacted"])
        stall = [*execute, "resume", threads["killed"], "job golf stall"]
        programs.kill_in_tool_call(machine, stall, environment)
        return threads

    def start(self, machine, model, run):
        model.reset(_answer)
        self.directory(machine, run).mkdir()
        words = ["codex", *_settings(model), "exec", "--skip-git-repo-check", "job bystander"]
        output = programs.succeed(machine, words, self.environment(machine))
        return re.search(r"session id: (\S+)", output)[1]

    def resume(self, machine, model, run, session, command=None):
        execute = shlex.join(["codex", *_settings(model), "exec", "--skip-git-repo-check"])
        line = (command or f"codex resume {session}").replace("codex resume", f"{execute} resume")
        environment = self.environment(machine)
        output = programs.run_pasted(machine, f"{line} {PROBE}", environment, printed=command)
        # An import's command names a sandbox, which must outrank the one in the rollout.
        if sandbox := re.search(r"sandbox_mode=(\S+)", command or ""):
            for wanted in (f"workdir: {machine.project}\n", f"sandbox: {sandbox[1]}"):
                if wanted not in output:
                    raise AgentFailed(f"Codex did not start with {wanted}")
        return [entry for entry in model.history() if not entry.startswith(_INJECTED)]

    def sessions_to_try(self, damage, sessions):
        if "/sessions/" not in damage.path:
            return ["reverted", "killed"]
        # A rollout that is named after none of the sessions is the sub-agent's.
        owners = [label for label, id in sessions.items() if id in damage.path] or ["delegating"]
        return [*owners, "forked"] if owners == ["reverted"] else owners


class _AppServer:
    def __init__(self, lines):
        self._lines = lines
        client = {"name": "conformance", "version": "1"}
        self._call("initialize", clientInfo=client, capabilities={"experimentalApi": True})

    def _call(self, method, **params):
        self._lines.send({"id": method, "method": method, "params": params})
        answer = self._lines.until("id", method)
        if "error" in answer:
            raise AgentFailed(f"{method}: {answer['error']['message']}")
        return answer["result"]

    def turn(self, thread, prompt):
        words = [{"type": "text", "text": prompt}]
        started = self._call("turn/start", threadId=thread, input=words)
        self._lines.until("method", "turn/completed")
        return started["turn"]["id"]

    def revert(self, thread):
        self._call("thread/resume", threadId=thread)
        self._call("thread/revert", threadId=thread, beforeTurnId=self.turn(thread, "job undone"))
        self.turn(thread, "job kept")

    def fork(self, thread):
        fork = self._call("thread/fork", threadId=thread)["thread"]["id"]
        self.turn(fork, "job forked")
        return fork

    def compact(self, thread):
        self._call("thread/resume", threadId=thread)
        self._call("thread/compact/start", threadId=thread)
        self._lines.until("method", "turn/completed")
        self.turn(thread, "job later")


def _settings(model):
    """Flags rather than a config.toml, since the mock's port differs each time."""
    provider = f'name="mock",base_url="{model.url}/v1",wire_api="responses",stream_max_retries=0'
    settings = [
        'model="mock"',
        'model_provider="mock"',
        f"model_providers.mock={{{provider}}}",
        f'chatgpt_base_url="{model.url}"',
        'sandbox_mode="danger-full-access"',
        'approval_policy="never"',
        "allow_login_shell=false",
        "check_for_update_on_startup=false",
        "analytics.enabled=false",
        "feedback.enabled=false",
        "skills.bundled.enabled=false",
        *(f"features.{feature}=false" for feature in _SWITCHED_OFF),
    ]
    return [word for setting in settings for word in ("-c", setting)]


def _answer(request):
    if request.prompt.startswith("<subagent_notification>"):
        return Say("The helper is back.")
    name = programs.job(request)
    if not name:
        is_helper = request.prompt == "Look around."
        return Say("Nothing here." if is_helper else "A summary of the work.")
    plan = []
    if "tool" in request.prompt:
        plan = [Call("exec_command", {"cmd": f"echo result of {name}"})]
    elif "stall" in request.prompt:
        plan = [Call("exec_command", {"cmd": programs.STALLING_COMMAND})]
    elif "delegate" in request.prompt:
        children = re.findall(r'"agent_id":"([\w-]+)', request.items[-1].text)
        namespace = {"namespace": "multi_agent_v1"}
        plan = [
            Call("spawn_agent", {"message": "Look around."}, namespace),
            Call("wait_agent", {"targets": children}, namespace),
        ]
    return plan[request.step] if request.step < len(plan) else Say(f"Finished {name}.")


DRIVERS = [Codex()]
