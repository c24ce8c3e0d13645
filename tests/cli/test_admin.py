import os
import subprocess
import sys
from pathlib import Path

import pytest
import typer

from farm import Farm, InputError
from farm.cli.app import make_app


def test_doctor_on_a_healthy_machine(cli):
    ran = cli("doctor", "--json")
    parts = {finding["part"]: finding for finding in ran.json}
    assert ran.status == 0
    assert parts.keys() >= {"tensorrt", "gpu", "targets", "database", "broker", "store"}
    assert parts["tensorrt"]["detail"].startswith("TensorRT")
    assert "rtx:sm89" in parts["targets"]["detail"]


def test_doctor_names_every_fault_with_its_fix_and_no_password(cli, tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("FARM_STORE_URL", str(tmp_path / "file/store"))
    monkeypatch.setenv("FARM_DATABASE_URL", f"postgresql://me:hunter2@/farm?host={tmp_path}")
    monkeypatch.setenv("FARM_BROKER_URL", "amqp://me:hunter2@127.0.0.1")
    ran = cli("doctor", "--json")
    faults = [finding for finding in ran.json if finding["status"] == "fault"]
    assert (ran.status, [fault["part"] for fault in faults]) == (3, ["database", "broker", "store"])
    assert all(fault["mend"] for fault in faults)
    assert "hunter2" not in ran.out + ran.err


def test_with_json_an_error_is_json_too(cli):
    ran = cli("status", "nothing", "--json")
    assert (ran.status, ran.json["error"]["message"]) == (2, "there is no job nothing")


def test_the_reference_names_every_command_and_flag():
    reference = (Path(__file__).parents[2] / "docs/cli.md").read_text()
    groups = [("farm", typer.main.get_command(make_app()))]
    missing = []
    for path, group in groups:
        for name, command in group.commands.items():
            if hasattr(command, "commands"):
                groups.append((f"{path} {name}", command))
                continue
            flags = [
                max(option.opts[:2], key=len) for option in command.params if option.opts[0].startswith("-")
            ]
            missing += [text for text in (f"{path} {name}", *flags) if text not in reference]
    assert missing == []


def test_shell_completion():
    def complete(line):
        asked = {"_FARM_COMPLETE": "complete_bash", "COMP_WORDS": line, "COMP_CWORD": str(line.count(" "))}
        return subprocess.check_output(
            [sys.executable, "-m", "farm"], env=os.environ | asked, text=True
        ).split()

    assert complete("farm su") == ["submit"]
    assert complete("farm submit --prec") == ["--precision"]
    assert complete("farm submit --precision f") == ["fp16", "fp32", "fp8"]


@pytest.mark.parametrize("flag", ["--older-than", "--max-size"])
def test_gc_takes_no_number_without_a_unit(cli, flag):
    ran = cli("gc", flag, "30")
    assert (ran.status, "unit" in ran.err) == (2, True)


def test_a_shape_set_takes_plain_rows_and_its_export_names_what_is_ambiguous(cli):
    Farm().shape_sets.add("prod", [{"shapes": {"batch": [2], "x": [1, 8]}, "count": 3}])
    assert "batch: written as inputs of rank 1" in cli("shapes", "export", "prod", "--format", "trtexec").err
    with pytest.raises(InputError, match="not an observation"):
        Farm().shape_sets.add("prod", [{"x": [1, 8]}])
