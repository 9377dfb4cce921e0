"""The benchmarks' machinery, on miniature rows. No test here says anything about speed."""

import dataclasses
import math
import os
import shutil
import time
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from gguf import GGMLQuantizationType as Kind

from benchmarks import budgets, results
from benchmarks.command_line import Settings
from benchmarks.contenders import CPU, Machine
from benchmarks.language import llama_cpp
from benchmarks.language import rows as language_rows
from benchmarks.language import run as language_run
from benchmarks.language import tables as language_tables
from benchmarks.language.random_blocks import blank_model, read_back, write_random_blocks
from benchmarks.language.steps import StepLog
from benchmarks.models import architectures, host
from benchmarks.models import run as model_run
from benchmarks.models import tables as model_tables
from benchmarks.models.rows import ModelRow, all_rows
from benchmarks.models.work import Forward, Generate
from benchmarks.ops import run as op_run
from benchmarks.ops import tables as op_tables
from benchmarks.ops.rows import TINY_ADD
from benchmarks.results import Figures, Results
from benchmarks.workers import Failure, Worker, start_all

ROOT = Path(__file__).parents[2]
BACKEND = os.environ.get("TORCH_WEBGPU_BACKEND") or "wgpu"
MACHINE = Machine("cpu", "2", "gpu")


def parse(markdown):
    """The cells of the first table, by row and column."""
    first = next(part for part in markdown.split("\n\n") if part.startswith("|"))
    header, _, *lines = ([cell.strip() for cell in line.split("|")[1:-1]] for line in first.splitlines())
    return {line[0]: dict(zip(header, line, strict=True)) for line in lines}


# Workers import this module to find these, so it must not import the package itself.
def model_rows():
    def row(name, function, **options):
        def load(device):
            return Forward(device, None, [torch.randn(8)], function)

        return ModelRow(name, load, 1e-4, modes=("eager",), libraries=(), **options)

    def on_ours(function):
        return lambda x: function(x) if x.device.type == "webgpu" else x

    return [
        [
            row("raises", on_ours(lambda x: x.view(3))),
            row("wrong", on_ours(lambda x: x * 1.01)),
            row("falls back", lambda x: torch.linalg.inv(x.double()[:4].view(2, 2))),
            row("right", lambda x: x + x),
            row("in a budget", lambda x: x + torch.ones(1 << 19).to(x.device)[:8], budget="3MiB"),
        ]
    ]


def op_rows():
    return [TINY_ADD, dataclasses.replace(TINY_ADD, name="wrong", exact=torch.sub)]


class Unruly:
    def __init__(self, contender, catalog):
        self.machine = dataclasses.replace(MACHINE, is_software=True)

    def sleep(self, seconds):
        time.sleep(seconds)
        return "awake"

    def die(self):
        os._exit(1)


def test_model_rows_are_checked_and_a_bad_one_stops_no_other(tmp_path):
    settings = Settings(runners=f"^{BACKEND} ", jobs=2, json=tmp_path / "run.json", allow_software=True)
    found = model_run.run(model_rows, settings)
    assert results.load([settings.json]) == found
    cells, ours = parse(model_tables.markdown(found)), {"dawn": "Dawn eager", "wgpu": "wgpu eager"}[BACKEND]
    assert cells["raises"][ours] == "FAILED" and "RuntimeError" in cells["raises"]["Notes"]
    assert cells["wrong"][ours].endswith("WRONG")
    assert cells["falls back"][ours].endswith("*") and "fallbacks: " in cells["falls back"]["Notes"]
    assert float(cells["right"][ours].replace(",", "")) > 0
    (limited,) = parse(budgets.markdown(found)).values()
    assert (limited["Work"], limited["Uploaded, MiB"]) == ("in a budget", "2")
    assert 2 <= float(limited["Peak, MiB"]) <= 3 and float(limited["vs no limit"]) > 0
    with pytest.raises(SystemExit, match=r"^Wrong or failed: raises; wrong$"):
        found.exit_on_faults()


@pytest.mark.thorough
def test_op_rows_are_checked_on_a_baseline_checkout(tmp_path):
    for folder in ("torch_webgpu_ops", "specs", "wgsl"):
        shutil.copytree(ROOT / folder, tmp_path / folder)
    settings = Settings(
        runners="before", baseline=tmp_path, baseline_backends=(BACKEND,), jobs=2, allow_software=True
    )
    found = op_run.run(op_rows, settings)
    rows = found.rows("ops")
    for way in ("resident", "round_trip"):
        right, wrong = (rows[name][f"{BACKEND}-before", way] for name in (TINY_ADD.name, "wrong"))
        assert right.seconds and right.variant and not right.fault
        assert wrong.fault == "the result is wrong"
    assert "the result is wrong" in parse(op_tables.markdown(found))["wrong"]["Notes"]


@pytest.mark.thorough
def test_a_worker_that_dies_or_hangs_is_replaced_and_software_is_refused():
    worker = Worker(Unruly, CPU, list, timeout=60)
    try:
        with pytest.raises(Failure, match="died"):
            worker.call("die")
        assert worker.call("sleep", 0) == "awake"
        with pytest.raises(SystemExit, match="software adapter"):
            start_all([worker], Settings())
        worker.timeout = 0.1
        with pytest.raises(Failure, match="no answer"):
            worker.call("sleep", 60)
    finally:
        worker.stop()


def test_ratios_take_dawn_even_where_wgpu_is_faster_and_later_files_win(tmp_path):
    def save(name, seconds):
        figures = [Figures("models", "row", *runner.split(), value) for runner, value in seconds.items()]
        Results(MACHINE).add(figures, tmp_path / name)
        return tmp_path / name

    first = save("a", {"cuda eager": 0.002, "dawn eager": 1, "wgpu eager": 0.001, "dawn compiled": 0.001})
    second = save("b", {"dawn eager": 0.004, "dawn-before eager": 0.012})
    assert parse(model_tables.markdown(results.load([first, second])))["row"] == {
        "Work": "row",
        "CUDA": "2",
        "Dawn eager": "4",
        "Dawn compiled": "1",
        "wgpu eager": "1",
        "vs CUDA": "0.50 / 2.00",
        "No matrix units: wgpu vs CUDA": "2.00 / -",
        "Dawn before": "12 / -",
        "vs Dawn before": "3.00 / -",
    }


@pytest.mark.parametrize(
    "options", [{}, {"top_k": 50, "top_p": 0.9}, {"num_beams": 4}, {"no_repeat_ngram_size": 2}]
)
def test_the_check_of_generate_passes_its_own_tokens_and_no_others(options):
    model = architectures.LLAMA_1B.shrunk().build(torch.float32)
    work = Generate("cpu", model, torch.randint(3, 1000, (2, 4)), 8, **options)
    own = work.start("eager")()
    assert work.error(work.start("eager")(), own) < 1e-4
    wrong = own.clone()
    wrong[1, -1] = model(own[:, :-1]).logits[1, -1].argsort(descending=True)[200]
    assert work.error(wrong, own) > 0.1
    assert work.error(own[:, :-1], own) == math.inf


def test_a_changing_number_never_repeats_and_is_never_the_constant_one():
    seen = []
    work = host.Burst(seen.append, 5)
    for mode in ("constant", "changing"):
        call = work.start(mode)
        for _ in range(work.WARM + work.TIMED):
            call()
    assert len(set(seen)) == len(seen) // 2 + 1


def test_rows_have_distinct_names_and_generate_comes_first():
    names = [row.name for group in all_rows() for row in group]
    assert len(set(names)) == len(names) and "generate()" in names[0]


@pytest.fixture
def tools(tmp_path):
    """Stand-ins for llama.cpp's programs. Each notes its arguments, and is slower in its first process."""
    if os.name == "nt":
        pytest.skip("the stand-ins are shell scripts")
    answers = {
        "llama-bench": '[{"samples_ts": [1, $rate, 510]}]',
        "llama-batched-bench": '\n{"speed_tg": 1}\n{"speed_tg": $rate}\n{"speed_tg": 510}\n',
    }
    (tmp_path / "devices").write_text("Available devices:\n  Vulkan0: a GPU (2048 MiB, 2048 MiB free)\n")
    for name, answer in answers.items():
        (tmp_path / name).write_text(
            f'#!/bin/sh\ncd {tmp_path}\n[ "$1" = --list-devices ] && exec cat devices\n'
            f'[ -e arguments ] && rate=500 || rate=100\necho "$@" > arguments\n'
            f'[ -z "$GGML_VK_DISABLE_COOPMAT" ] || rate=50\ncat <<END\n{answer}\nEND\n'
        )
        (tmp_path / name).chmod(0o755)
    return tmp_path


@pytest.mark.parametrize(
    ("sizes", "arguments"),
    [
        ({"prompt": 20, "tokens": 4}, "-p 0 -n 4 -d 20 "),
        ({"prompt": 20, "tokens": 1}, "-p 20 -n 0 -d 0 "),
        ({"tokens": 4, "batch": 3}, "-npp 16 -ntg 4 -fa on -ngl all -npl 3,3,3 -c 60 "),
    ],
)
def test_llama_cpp_gives_the_median_of_its_second_process(tools, sizes, arguments):
    llama_cpp.warm_up(tools, tools, task := language_rows.Task("tiny", "F16", **sizes))
    assert llama_cpp.measure(tools, tools, task).seconds == 1 / 500
    assert f"tiny-F16.gguf {arguments}" in (tools / "arguments").read_text()


def test_a_prefill_of_llama_cpp_that_had_to_compile_does_not_count(tools):
    task = language_rows.Task("tiny", "F16", prompt=20, tokens=1)
    assert llama_cpp.measure(tools, tools, task).seconds == 1 / 500


def test_wgpu_is_set_against_llama_cpp_without_its_matrix_units(tools):
    task = language_rows.Task("tiny", "F16", prompt=20, tokens=1)
    peer = llama_cpp.measure(tools, tools, task, llama_cpp.WITHOUT_UNITS)
    ours = Figures(task.table, task.name, "wgpu", "eager", 1 / 40)
    (row,) = parse(language_tables.markdown(Results(MACHINE, {}, [peer, ours]))).values()
    assert (row["llama.cpp, no matrix units"], row["No matrix units: wgpu vs llama.cpp"]) == ("50", "0.80")


def test_llama_cpp_is_not_timed_on_the_cpu(tools):
    (tools / "devices").write_text("Available devices:\n  BLAS: MKL (0 MiB, 0 MiB free)\n")
    figures = llama_cpp.measure(tools, tools, language_rows.Task("tiny", "F16"))
    assert figures.seconds is None and "no Vulkan GPU" in figures.fault


def test_a_way_is_set_against_our_greedy_rate_and_a_step_against_one_of_one_token():
    greedy, beams = (language_rows.Task("tiny", "F16", way=way) for way in ("", "four beams"))
    single, double = (language_rows.Step("tiny", "F16", tokens=tokens) for tokens in (1, 2))
    times = [(greedy, 0.002), (beams, 0.005), (single, 0.004), (double, 0.005)]
    figures = [Figures(task.table, task.name, "dawn", "eager", seconds) for task, seconds in times]
    rates, costs = language_tables.markdown(Results(MACHINE, {}, figures)).split("###")[1:]
    assert [row["Dawn vs its greedy rate"] for row in parse(rates).values()] == ["", "0.40"]
    assert [row["Dawn, in steps of 1"] for row in parse(costs).values()] == ["", "1.25"]


@pytest.mark.parametrize("name", ["Llama-3.2-1B", *language_rows.QWENS])
@torch.no_grad()
def test_a_file_of_random_blocks_is_the_same_model_to_us_and_to_the_peer(name, tmp_path):
    import torch_webgpu_ops as wg

    blank = blank_model(language_rows.MODELS[name].shrunk(), 64)
    blank.config.to_json_file(tmp_path / "a.json")
    path = write_random_blocks(blank, tmp_path / "a.gguf", Kind.Q4_0)
    ours, ids = wg.load_gguf(path, torch.float32).cpu().dequantize(), torch.randint(1000, (1, 9))
    expected = read_back(path, torch.float32)(ids).logits
    assert 0.1 < expected.std() < 10
    torch.testing.assert_close(ours(ids).logits, expected)


def test_a_token_with_no_attention_before_it_counts_for_the_last_step():
    log = StepLog(calls := [])
    for ops in (["matmul", "attention"], ["attention", "matmul", "add"], [], ["copy"], ["attention"]):
        calls += [SimpleNamespace(op=op, gpu_seconds=1.0) for op in ops]
        log(None, None)
    assert [(step.gpu_seconds, step.tokens) for step in log.steps] == [(2, 1), (3, 3), (1, 1)]


@pytest.mark.thorough
def test_every_kind_of_language_row_runs_and_brings_its_yardstick(tools, monkeypatch):
    monkeypatch.setitem(language_rows.MODELS, "tiny", architectures.LLAMA_1B.shrunk())
    tasks = [
        *(language_rows.Task("tiny", "F16", prompt=20, tokens=4, way=way) for way in ("", "four beams")),
        *(language_rows.Step("tiny", "F16", tokens=tokens) for tokens in (1, 2, 4)),
        language_rows.HostTime("tiny", "F16"),
        language_rows.StartUp("tiny", "F16"),
    ]
    settings = Settings("beams|step of 2|host|start-up", f"^{BACKEND} ", jobs=2, allow_software=True)
    found = language_run.run(tasks, tools, tools, settings)
    found.exit_on_faults()
    ours = [figures for figures in found.figures if figures.contender == BACKEND]
    assert [figures.row for figures in ours] == [task.name for task in tasks if task is not tasks[4]]
    assert not any(figures.fallbacks for figures in ours)
    assert [row["llama.cpp"] for row in parse(language_tables.markdown(found)).values()] == ["500", ""]
