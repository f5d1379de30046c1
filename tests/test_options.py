"""The keywords and flags of the release keep working, and both come from one definition."""

import inspect
import json
import re
import shlex
import shutil
import subprocess
import sys
from dataclasses import fields
from pathlib import Path

import pytest
import typer
import upstream
from helpers import ROOT, report_of, run

import onnxparity
from onnxparity.cli.commands import app
from onnxparity.options import GROUPS, CommandOptions, Options

pytestmark = pytest.mark.quick

DUMP = {"inputs": None, "seed": 0, "dims": None, "shapes": None, "ranges": None, "timeout": 60.0, "memory": 1 << 30}
SHARED = DUMP | {"search": "quick", "trust": False, "random_weights": False}
SHARED |= dict.fromkeys(["headers", "ca_cert", "budget", "accept", "html", "repro", "fix"])
COMPARE = SHARED | {"outputs": (), "map": None, "atol": None, "rtol": None, "feedback": None}
COMPARE |= {"steps": None}  # which is still 1, but for prompts
KEYWORDS = {
    "compare": COMPARE,
    "assert_parity": COMPARE,
    "check": SHARED | {"batch_axis": None, "triton_config": None},
    "dump": DUMP | {"output": None, "names": (), "ops": ()},
}
FLAGS = {
    "compare": "reference candidate --inputs --outputs --map --search --seed --atol --rtol --steps --feedback --dim "
    "--shape --range --trust --header --ca-cert --budget --timeout --memory --json --html --repro --random-weights "
    "--fix --accept --save-input",
    "check": "side --inputs --search --seed --dim --shape --range --trust --header --ca-cert --budget --timeout "
    "--memory --batch-axis --triton-config --json --html --repro --random-weights --fix --accept --save-input",
    "dump": "side --output -o --inputs --name --op --seed --dim --shape --range --timeout --memory --json",
    "optimize": "model --with --output -o --inputs --search --seed --atol --rtol --dim --shape --range --budget "
    "--timeout --memory --json --html --repro --random-weights",
    "sweep": "reference candidate --inputs --pairs --jobs -j --scheduler --jsonl --restart --junit --json --outputs "
    "--map --search --seed --atol --rtol --trust --header --ca-cert --timeout --memory",
    "rank": "reference candidates --inputs --require --task --search --json --html",
    "show": "report --html",
    "example": "folder",
}


@pytest.mark.parametrize("name", KEYWORDS)
def test_a_function_shows_the_keywords_of_the_release(name):
    function = getattr(onnxparity, name)
    defaults = {each.name: each.default for each in inspect.signature(function).parameters.values()}
    assert defaults.items() >= KEYWORDS[name].items()
    assert all(f"\n        {keyword}: " in function.__doc__ for keyword in defaults)
    flags = {each.name: each.default for each, _ in Options.taken_by(name.replace("assert_parity", "compare"))}
    assert dict(list(defaults.items())[-len(flags) :]) == flags


def test_rank_takes_its_flags_as_keywords():
    defaults = {each.name: each.default for each in inspect.signature(onnxparity.rank).parameters.values()}
    assert dict(list(defaults.items())[3:]) == {each.name: each.default for each, _ in Options.taken_by("rank")}


def test_help_shows_each_option_in_a_group():
    assert {each.name for each in fields(CommandOptions)} <= {
        name for names in GROUPS.values() for name in names.split()
    }
    text = run("compare", "--help").out
    assert re.findall(r"^(\w+):$", text, re.MULTILINE) == ["Arguments", *GROUPS, "Other"]
    assert text.index("Criteria:") < text.index("--require") < text.index("Reports:")


@pytest.mark.parametrize("name", FLAGS)
def test_a_command_has_the_flags_of_the_release(name):
    parameters = typer.main.get_command(app).commands[name].params
    flags = {flag for each in parameters for flag in each.opts}
    assert flags >= set(FLAGS[name].split()) and all(each.help for each in parameters)
    assert (flags >= {"--verbose", "-v"}) == (name != "show")


def test_every_option_has_a_description_and_a_command():
    for each in fields(CommandOptions):
        option = each.metadata["option"]
        assert option.description and option.commands and set(option.commands.split()) <= set(FLAGS)


@pytest.mark.parametrize(
    ("name", "keyword"),
    [("compare", "tolerance"), ("compare", "json"), ("assert_parity", "ops"), ("check", "atol"), ("dump", "trust")],
)
def test_a_keyword_that_the_function_does_not_take(name, keyword):
    with pytest.raises(TypeError, match=f"unexpected keyword argument '{keyword}'"):
        getattr(onnxparity, name)("a.onnx", "b.onnx", **{keyword: 1})


def test_the_text_of_flags_becomes_the_values_of_keywords(monkeypatch):
    def job(side, inputs, **keywords):
        raise LookupError(keywords)

    monkeypatch.setattr("onnxparity.commands.check.check", job)
    line = "check m --dim n=2 --dim k=3 --shape x:[1,3] --range x=0,9 --batch-axis -1 --memory 1.5G --header 'A: b'"
    with pytest.raises(LookupError) as raised:
        app(shlex.split(line), standalone_mode=False)
    expected = {"dims": {"n": 2, "k": 3}, "shapes": {"x": (1, 3)}, "ranges": {"x": (0, 9)}, "batch_axis": -1}
    expected |= {"memory": 3 << 29, "headers": {"A": "b"}}
    assert raised.value.args[0] == Options(**expected).keywords("check")


@pytest.mark.parametrize("bad", ["--dim n", "--shape x=a", "--range x=1", "--map a", "--feedback a", "--memory 5"])
def test_bad_text_is_told_with_its_flag(bad):
    with pytest.raises(onnxparity.UsageError, match=f"^{bad} should look like"):
        app(["compare", "a.onnx", "b.onnx", *bad.split()], standalone_mode=False)


def test_printed_options_hold_no_header():
    assert "hunter2" not in repr(CommandOptions(headers={"Authorization": "hunter2"}))


@upstream.relies_on_a_difference("before.onnx", "after.onnx")
def test_a_sweep_with_every_option_has_the_identity_of_the_release_and_replays_them():
    shutil.copytree(ROOT / "tests/stored/1", ".", dirs_exist_ok=True)
    options = "--outputs heatmap --map image=image --search none --seed 3 --atol 0.0 --rtol 1e-07 --trust"
    options += " --timeout 30.0 --memory 500M"
    line = f"sweep before.onnx after.onnx --inputs data.py --jsonl new.jsonl --header A:b -v -j 2 {options}"
    _, report = report_of(*line.split())
    assert json.loads(Path("new.jsonl").read_text().splitlines()[0])["sweep"] == "b6cca9ee4a0d6362"
    assert report["groups"][0]["command"].endswith(f".npz {options}")


@pytest.mark.parametrize("flags", [[], ["-v"]])
def test_verbose_shows_this_log_and_no_other(flags):
    program = """if True:
        import logging, onnxparity.cli, onnxparity.commands.check
        def job(*_, **__):
            logging.getLogger("onnxparity.pipeline").debug("node %s", "a\\x1b[2J")
            logging.getLogger("httpx").info("a secret")
            raise SystemExit
        onnxparity.commands.check.check = job
        onnxparity.cli.main()"""
    done = subprocess.run([sys.executable, "-c", program, "check", "m.onnx", *flags], capture_output=True, text=True)
    assert done.stderr.split()[1:] == (["s", "pipeline:", "node", r"a\x1b[2J"] if flags else [])
