import json

from tests.agents.samples import Sample


def make(user):
    (file := user / "scan/scan_checkpoint.json").parent.mkdir()

    def save(iteration):
        state = {"iteration": iteration, "messages": [{"role": "user"}] * iteration}
        config = {"targets": ["https://app.example.com"]}
        file.write_text(json.dumps({"version": 1, "scan_config": config, "agent_state": state}))

    save(3)
    return Sample(file.parent, history=file, forget=lambda: save(2))
