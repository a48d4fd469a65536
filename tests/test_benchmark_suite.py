"""The benchmark of all calls runs, and leaves none out."""

import json
import re
import sys

import slimtorch
from toolkit import ROOT

from benchmarks.suite import __main__ as suite

# Results, errors, and calls that are timed as part of another.
UNTIMED = {
    *("CheckResult", "Report", "TuneResult", "PruningReport", "StepResult", "Plan", "SplitResult"),
    *("LowSavingWarning", "TraceError", "PackedTensor", "CompressedTensor", "FrozenLayer", "nn"),
    *("tolerates", "unwrap", "context_of"),
}


def test_every_public_call_is_timed():
    source = "".join(path.read_text() for path in (ROOT / "benchmarks/suite").glob("*.py"))
    assert {*slimtorch.__all__, *slimtorch.nn.__all__} - set(re.findall(r"\w+", source)) <= UNTIMED


def test_every_case_runs_at_the_small_size(monkeypatch, tmp_path):
    monkeypatch.setitem(suite.AXES, "size", ("small",))
    monkeypatch.setattr(suite, "_flops_per_us", lambda *_: 1e6)
    monkeypatch.setattr(suite.harness, "TURN_SECONDS", 0)
    left_out = "bfloat16", "float16", "contiguous", "compiled"
    arguments = ["--device", "cpu", "--rounds", "1", "--out", str(tmp_path), "--without", *left_out]
    monkeypatch.setattr(sys, "argv", ["suite", *arguments, "--cases", *suite.CASES])
    suite.main()
    rows = [json.loads(line) for line in (tmp_path / "suite-cpu.jsonl").read_text().splitlines()]
    assert [row["case"] for row in rows] == list(suite.CASES)
    assert all(row["us"] > 0 and {"speedup", "over_limit"} & row.keys() for row in rows)
