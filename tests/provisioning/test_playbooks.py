"""What is read from Ansible's events, and what its runner must leave alone."""

import json
import signal
import sys

from otro_provisioning import playbooks

TASKS = [
    {"name": "Change [one]", "debug": {"msg": "fatal: [b] => {}"}, "changed_when": True},
    {"name": "Shrug", "fail": {"msg": "ignored"}, "ignore_errors": True},
    {"name": "Check keys", "assert": {"that": "lookup('config', 'HOST_KEY_CHECKING')"}},
    {"name": "Fail", "fail": {"msg": "no {{ item }}"}, "loop": ["x"], "when": "'b' in group_names"},
]


def test_changes_and_failures_are_told_apart(tmp_path, monkeypatch):
    local = {"ansible_connection": "local", "ansible_python_interpreter": sys.executable}
    inventory = {"a": {"hosts": {"one": local}}, "b": {"hosts": {"two": local}}}
    (tmp_path / "inventory.yml").write_text(json.dumps(inventory))
    (tmp_path / "play.yml").write_text(
        json.dumps([{"hosts": "all", "gather_facts": False, "tasks": TASKS}])
    )
    monkeypatch.setattr(playbooks, "FOLDER", tmp_path)
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("ANSIBLE_HOST_KEY_CHECKING", raising=False)
    on_interrupt, inputs = signal.getsignal(signal.SIGINT), {"one": {}, "two": {}}

    outcome = playbooks.play("play", tmp_path / "inventory.yml", inputs)
    assert sorted(outcome.changes) == [("one", "Change [one]"), ("two", "Change [one]")]
    assert outcome.failures == {"two": "Fail: no x"}
    assert signal.getsignal(signal.SIGINT) is on_interrupt
    missing = playbooks.play("missing", tmp_path / "inventory.yml", inputs)
    assert "could not be found" in missing.failures["one"]
