"""Every outcome of the trial that turns Triton and CUDA graphs on, with a CPU standing in for the GPU."""

import dataclasses
import json
import os
import pickle
import subprocess
import sys
import time
from pathlib import Path

import filelock
import psutil
import pytest
import torch

import fakmodels
from fakmodels import ops, proof
from fakmodels.cli import main
from fakmodels.proof import child, result
from fakmodels.proof.plan import plan_for, role
from fakmodels.utils.validation import validated
from fakmodels.verification import trial
from tests.devices.cases import loss_and_gradients, pack_and_adapt, tiny
from tests.models.new_families import TINY

pytest.importorskip("triton")
from tests.devices.pretend_gpu import PretendGpu

PROMPT = [[5, 6, 7]]
SMALL = "tiny-llama"


def new_process():
    proof._results.clear()
    ops.backends._defaults.clear()


@pytest.fixture(autouse=True)
def _the_cpu_needs_proof(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(proof, "_DEVICE_TYPE", "cpu")
    monkeypatch.setattr(proof, "plan_for", lambda model, use: plan_for(model, use)._replace(tokens=24))
    monkeypatch.setattr(proof, "_results", {})
    monkeypatch.setattr(ops.backends, "_defaults", {})


@pytest.fixture
def gpu(monkeypatch):
    """Its trials run in this process, and are listed in `gpu.trials`."""
    gpu = PretendGpu(monkeypatch.setattr)
    gpu.trials = []

    def run(plan, blank):
        gpu.trials.append(plan.use)
        with torch.enable_grad(), ops.use_backend("portable"):
            found = trial.findings(plan, lambda stage: None)
        gpu.kernel_calls.clear()
        gpu.replays = 0
        return validated(result.Result, dataclasses.asdict(blank) | found, "findings")

    monkeypatch.setattr(child, "run", run)
    return gpu


@pytest.fixture
def trials(monkeypatch):
    """Trials that take no time and find the graph good. The list has one entry for each."""
    plans = []

    def run(plan, blank):
        plans.append(plan)
        return dataclasses.replace(blank, verdicts=(result.Verdict(result.STEP, 0.0, 1e-3, 1.0, 2.0, None),))

    monkeypatch.setattr(child, "run", run)
    return plans


def generates_rightly(model=None):
    model = model or tiny(SMALL)
    with ops.use_backend("portable"):
        expected = fakmodels.generate(model, PROMPT, 4, stop_ids=())
    return fakmodels.generate(model, PROMPT, 4, stop_ids=()) == expected


def backend():
    return ops.backends.running(torch.device("cpu"), torch.float32)


def complaint(caplog):
    """The one line on what failed."""
    (line,) = [line for line in caplog.messages if line.startswith("Using the portable path")]
    assert "\n" not in line and "fakmodels verify" in line
    return line


# What a trial finds


def test_what_agrees_and_is_faster_is_on_and_is_tried_once(gpu, caplog):
    assert generates_rightly() and ops.backend() == "triton"
    assert gpu.replays and all(gpu.used(kernel) for kernel in ("RoPE", "norm", "cached attention", "storing", "silu"))
    assert len(caplog.messages) == 1 and "This is done once" in caplog.text
    kinds = backend().kinds
    caplog.clear()
    new_process()
    assert generates_rightly() and backend().kinds == kinds
    assert gpu.trials == ["generation"] and not caplog.text


def test_training_is_proved_at_its_first_pass_with_each_layout(gpu):
    model, ids = tiny("tiny-gpt-oss"), torch.randint(512, (2, 20))
    loss_and_gradients(model, ids)
    loss_and_gradients(model, ids, position_ids=torch.arange(20)[None] % 7)
    loss_and_gradients(model, ids, attention_mask=torch.arange(20) < torch.tensor([[20], [9]]))
    assert gpu.trials == ["training"]
    backward = [label for label in gpu.kernel_calls if label.startswith("attention backward")]
    assert len(backward) == 6  # with and without a window
    assert all(gpu.used(kernel) for kernel in ("loss", "experts' gradient", "dense matmul, grouped", "embedding"))


def one_wrong_row(out, *_):
    out[0, 0, -1] *= 1.01
    return out


def overwrite_input(out, x, *_):
    x.add_(1)
    return out


def refuse(*_):
    raise RuntimeError("Failed to find C compiler.\nMore advice")


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        (one_wrong_row, "gave wrong values"),
        (lambda out, *_: out * torch.nan, "gave wrong values"),
        (lambda out, *_: out.double(), "gave wrong values"),
        (overwrite_input, "gave wrong values"),
        (refuse, "failed (RuntimeError: Failed to find C compiler.)"),
    ],
)
def test_a_wrong_kernel_is_named_and_alone_stays_off(gpu, caplog, fault, words):
    gpu.faults["RoPE"] = fault
    assert generates_rightly()
    assert "RoPE" in complaint(caplog) and words in complaint(caplog)
    assert not gpu.used("RoPE") and gpu.used("norm") and gpu.replays


def test_a_kernel_that_writes_the_cache_wrongly_stays_off(gpu, caplog):
    gpu.faults["storing"] = lambda _, k, v, keys, *__: keys[:, :, -1].fill_(1) is None or None
    assert generates_rightly() and "storing keys" in complaint(caplog)


def test_a_slower_kernel_stays_off_and_is_no_fault(gpu, caplog):
    gpu.slow = ("norm",)
    with caplog.at_level("INFO", "fakmodels"):
        assert generates_rightly()
    assert not gpu.used("norm") and gpu.used("RoPE")
    on = len(backend().kinds)
    assert f"faster in {on} of {on + 3} kinds of call; CUDA graphs are on" in caplog.text
    assert "Using the portable path" not in caplog.text


@pytest.mark.parametrize("graph_time", [0.5, 2])
def test_a_kernel_that_is_only_slow_to_launch_is_on_if_the_faster_graph_is(gpu, graph_time):
    gpu.slow_to_launch = ("cached attention",)
    gpu.graph_time = graph_time
    assert generates_rightly()
    assert bool(gpu.used("cached attention")) == bool(gpu.replays) == (graph_time < 1)


def stale(step):
    results = []
    return lambda: results.append(step()) or results[0]


def uncapturable(step):
    raise ops.backends.NotReplayable("CUDA could not capture one")


def not_finite(step):
    def replay():
        logits = step()
        return None if logits is None else logits * torch.nan

    return replay


@pytest.mark.parametrize("fault", [stale, not_finite])
@pytest.mark.parametrize("family", [SMALL, pytest.param("tiny-qwen3-moe", marks=pytest.mark.slow)])
def test_a_wrong_step_is_named_and_turns_the_kernels_off_too(gpu, caplog, family, fault):
    gpu.graph_fault = fault
    assert generates_rightly(tiny(family))
    assert "CUDA graph gave wrong values" in complaint(caplog) and backend() is ops.backends.PORTABLE
    report = "\n".join(proof.settle(tiny(family), "generation").report())
    assert "no    RoPE" in report and "yes" not in report


def test_a_failed_capture_is_named_and_the_kernels_run_without_it(gpu, caplog):
    gpu.graph_fault = uncapturable
    assert generates_rightly()
    assert "CUDA graph" in complaint(caplog) and "could not capture" in complaint(caplog)
    assert not gpu.replays and gpu.used("RoPE")


def test_a_trial_that_dies_turns_off_what_an_earlier_one_proved(gpu, monkeypatch):
    assert proof.settle(tiny(SMALL), "generation") and backend().kinds
    monkeypatch.setattr(child, "run", lambda plan, blank: blank.failed("the trial died at: RoPE (signal 11)"))
    assert proof.settle(tiny(SMALL), "training").fault and backend() is ops.backends.PORTABLE


def test_without_triton_training_has_no_trial(trials, monkeypatch, caplog):
    monkeypatch.setitem(sys.modules, "triton", None)
    (line,) = proof.settle(tiny(SMALL), "training").report()
    assert line.endswith("Triton is not installed") and not trials and not caplog.text


@pytest.mark.parametrize(("stage", "is_kept"), [("starting", False), ("attention", True)])
def test_a_hang_is_kept_unless_the_child_was_only_slow_to_start(monkeypatch, stage, is_kept):
    def hangs(folder):
        if stage != "starting":
            (folder / child.PROGRESS).write_text(stage)

    monkeypatch.setattr(child, "_exit_status", hangs)
    assert proof.settle(tiny(SMALL), "generation").failure == f"the trial hung at: {stage}"
    assert any(result.folder().glob("*.json")) == is_kept


def test_without_triton_the_graph_is_proved_alone(gpu, monkeypatch, caplog):
    monkeypatch.setattr(ops.backends, "why_no_triton", lambda device: "it needs compute capability 8.0")
    with caplog.at_level("INFO", "fakmodels"):
        assert generates_rightly()
    assert gpu.replays and ops.backend() == "portable"
    assert "it needs compute capability 8.0; CUDA graphs are on" in caplog.text


def test_a_call_that_was_never_tried_is_portable(gpu):
    assert generates_rightly()
    ops.rms_norm(torch.randn(1, 40), torch.ones(40))
    ops.rms_norm(torch.randn(1, 64).half(), torch.ones(64).half())
    before = gpu.used("norm")
    ops.rms_norm(torch.randn(1, 64), torch.ones(64))
    assert not gpu.used("norm of 40") and gpu.used("norm") == before + 1
    ops.rms_norm(torch.randn(1, 64).half(), torch.ones(64).half())
    assert gpu.used("norm") == before + 1


def test_a_proved_kernel_that_fails_later_is_named_and_dropped(gpu, caplog):
    assert generates_rightly()
    gpu.faults["norm of 64, one row"] = refuse
    assert generates_rightly()
    assert caplog.text.count("Triton failed at norm of 64, one row, float32 (RuntimeError: Failed") == 1


def test_what_is_wrong_for_one_model_is_off_for_the_others(gpu):
    first = tiny(SMALL)
    assert generates_rightly(first)
    gpu.faults["norm of 64"] = lambda out, *_: out + 1
    assert generates_rightly(tiny("tiny-qwen3")) and generates_rightly(first)
    assert not gpu.used("norm of 64")


@pytest.mark.slow
@pytest.mark.parametrize("family", TINY)
def test_each_family_has_a_plan_that_travels_and_a_trial_without_faults(gpu, family):
    model = pack_and_adapt(tiny(family), "q8_0")
    plan = plan_for(model, "generation")
    assert pickle.loads(pickle.dumps(plan)).key == plan.key
    assert not proof.settle(model, "generation").fault and not proof.settle(model, "training").fault
    gpu.kernel_calls.clear()
    assert generates_rightly(model) and gpu.replays and gpu.used("cached attention")


def test_a_spec_that_cannot_be_made_smaller_harms_nothing(trials, monkeypatch, caplog):
    monkeypatch.setitem(proof.plan._LARGEST, "inner", 0)
    assert generates_rightly() and not trials
    assert caplog.text.count("cannot be tried for this model: inner must be") == 1


def test_a_matrix_inside_a_layer_of_pefts_keeps_its_role():
    assert role("model.layers.12.mlp.up_proj.base_layer", "weight") == role("model.layers.0.mlp.up_proj", "weight")


def test_a_forced_back_end_needs_no_trial(trials, monkeypatch):
    monkeypatch.setenv("FAKMODELS_BACKEND", "portable")
    model = tiny(SMALL)
    fakmodels.generate(model, PROMPT, 2)
    model(torch.tensor(PROMPT))
    assert not trials


@pytest.mark.parametrize("name", ["gemma-4-e2b", "gemma-4-26b-a4b", "gpt-oss-120b", "qwen3.5-35b-a3b", "gemma-4-31b"])
def test_the_trial_of_a_large_model_is_small_and_has_its_heads(name):
    model = fakmodels.build(name, device="meta", dtype=torch.bfloat16)
    small = plan_for(model, "generation").spec

    def mixers(spec):
        return {str({**vars(layer.attention), "window": None, "scale": None}) for layer in spec.layers}

    assert mixers(small) == mixers(model.spec) and small.width == model.spec.width
    assert sum(each.nbytes for each in fakmodels.build(small, device="meta", dtype="bfloat16").parameters()) < 1.2e9


# The child process


def child_runs(monkeypatch, code):
    """It finds its folder in `folder`."""
    prelude = "import os, pathlib, subprocess, sys, time\nfolder = pathlib.Path(sys.argv[1])\n"
    prelude += "def begin(stage):\n    with (folder / 'progress.txt').open('a') as file: print(stage, file=file)\n"
    monkeypatch.setattr(child, "_ARGUMENTS", ["-c", prelude + code])


FINISH = "(folder / 'findings.json').write_text('{\"without_triton\": \"finished\"}')\n"


@pytest.mark.slow
def test_a_real_child_proves_the_kernels(monkeypatch):
    gpu = PretendGpu(monkeypatch.setattr)
    monkeypatch.setattr(child, "_ARGUMENTS", ["-m", "tests.devices.pretend_gpu", "none"])
    assert generates_rightly() and gpu.used("RoPE") and gpu.replays


@pytest.mark.slow
def test_a_real_child_that_dies_in_a_kernel_names_it(monkeypatch, caplog):
    monkeypatch.setattr(child, "_ARGUMENTS", ["-m", "tests.devices.pretend_gpu", "exit"])
    assert generates_rightly()
    assert "died at: RoPE of 24, many rows, float32 (exit status 7" in complaint(caplog)


@pytest.mark.parametrize(
    ("code", "words"),
    [
        (
            "begin('norm'); os.chdir(folder); os.abort()",
            "died at: norm (" + ("exit status" if os.name == "nt" else "signal 6"),
        ),
        ("raise RuntimeError('CUDA error: illegal access\\nAdvice')", "RuntimeError: CUDA error: illegal access)"),
        ("sys.stderr.buffer.write(bytes(range(128, 256)) * 9999)", "died at: starting (exit status 0"),
    ],
    ids=["aborts", "raises", "babbles"],
)
def test_a_dying_child_harms_nothing_and_is_not_run_again(monkeypatch, caplog, code, words):
    child_runs(monkeypatch, code)
    for _ in range(2):
        caplog.clear()
        assert generates_rightly() and backend() is ops.backends.PORTABLE
        assert words in complaint(caplog)
        new_process()
        child_runs(monkeypatch, FINISH)


def has_ended(pid):
    try:
        psutil.Process(pid).wait(0)
    except psutil.TimeoutExpired:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        pass
    return True


def waits_for(path):
    """In place of a wait of some seconds: one that ends when the child has written this file."""
    wait = subprocess.Popen.wait

    def patient(process, timeout):
        if timeout != child._PATIENCE:
            return wait(process, timeout)
        while not path.exists() and process.poll() is None:
            time.sleep(0.01)
        raise subprocess.TimeoutExpired("", timeout)

    return patient


def test_a_hanging_child_is_killed_with_its_compiler(monkeypatch, caplog, tmp_path):
    pids = tmp_path / "pids"
    code = "begin('attention'); compiler = subprocess.Popen([sys.executable, '-c', 'import time; time.sleep(60)'])\n"
    code += "(folder / 'pids').write_text(f'{os.getpid()} {compiler.pid}')\n"
    code += f"os.replace(folder / 'pids', {str(pids)!r})\n"
    child_runs(monkeypatch, code + "time.sleep(60)")
    monkeypatch.setattr(subprocess.Popen, "wait", waits_for(pids))
    assert generates_rightly() and "hung at: attention" in complaint(caplog)
    hung, compiler = map(int, pids.read_text().split())
    assert has_ended(hung)
    assert any(has_ended(compiler) or time.sleep(0.01) for _ in range(2000))


def test_a_child_that_hangs_as_it_exits_has_its_findings_read(monkeypatch, tmp_path):
    done = tmp_path / "done"
    child_runs(monkeypatch, FINISH + f"open({str(done)!r}, 'w'); time.sleep(60)")
    monkeypatch.setattr(subprocess.Popen, "wait", waits_for(done))
    assert proof.settle(tiny(SMALL), "generation").without_triton == "finished"


def test_ctrl_c_ends_the_child_and_keeps_nothing(monkeypatch):
    children, wait = [], subprocess.Popen.wait

    def interrupted(process, timeout):
        if children:
            return wait(process, timeout)
        children.append(process)
        raise KeyboardInterrupt

    child_runs(monkeypatch, "time.sleep(60)")
    monkeypatch.setattr(subprocess.Popen, "wait", interrupted)
    with pytest.raises(KeyboardInterrupt):
        proof.settle(tiny(SMALL), "generation")
    assert children[0].poll() is not None and not list(result.folder().glob("*.json"))


@pytest.mark.parametrize(
    ("code", "words"),
    [
        ("raise RuntimeError('CUDA error: out of memory')", "out of memory"),
        ("raise KeyboardInterrupt", "KeyboardInterrupt"),  # as in training, where Ctrl-C lets the parent go on
        pytest.param("os.kill(os.getpid(), 9)", "signal 9", marks=pytest.mark.skipif(os.name == "nt", reason="POSIX")),
        ("(folder / 'findings.json').write_text('{\"verdicts\": 3}')", "could not be run (ValueError"),
    ],
)
def test_a_trial_that_was_hindered_is_tried_again_by_the_next_run(monkeypatch, caplog, code, words):
    child_runs(monkeypatch, code)
    assert generates_rightly() and words in complaint(caplog)
    new_process()
    child_runs(monkeypatch, FINISH)
    assert proof.settle(tiny(SMALL), "generation").without_triton == "finished"


def test_a_child_that_cannot_start_harms_nothing(monkeypatch, caplog):
    monkeypatch.setattr(sys, "executable", "no-such-python")
    assert generates_rightly() and "could not be run (FileNotFoundError" in complaint(caplog)


# The kept result


def has_graphs(model=None):
    new_process()
    proof.settle(model or tiny(SMALL), "generation")
    return backend().describe() == "portable, with CUDA graphs"


@pytest.mark.parametrize(
    "damage",
    [
        lambda text: b"",
        lambda text: text[: len(text) // 2],
        lambda text: b"\xff" + text,
        lambda text: b"[]",
        lambda text: text.replace(b'"error": 0.0', b'"error": null'),
        lambda text: text.replace(b'"limit"', b'"limits"'),
        lambda text: text.replace(b'"torch": "', b'"torch": "1'),
    ],
)
def test_a_damaged_result_is_found_again_and_replaced(trials, damage):
    assert has_graphs()
    (path,) = result.folder().glob("*.json")
    sound = path.read_bytes()
    path.write_bytes(damage(sound))
    assert has_graphs() and len(trials) == 2 and path.read_bytes() == sound


@pytest.mark.parametrize("obstacle", ["folder", "file"])
def test_a_result_that_cannot_be_kept_still_serves_this_run(trials, caplog, obstacle):
    if obstacle == "folder":
        Path(os.environ["XDG_CACHE_HOME"]).touch()
    else:
        has_graphs()
        (path,) = result.folder().glob("*.json")
        path.unlink()
        path.mkdir()
        trials.clear()
    assert has_graphs() and len(trials) == 1
    assert caplog.text.count("cannot be kept") == 1


def test_a_result_is_for_one_gpu_driver_and_version(monkeypatch):
    facts = {"name": "A", "driver": "580.1", "version": "1.0", "sources": "abc"}
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: facts["name"])
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (8, 9))
    monkeypatch.setattr(result, "installed_gpus", lambda: [fakmodels.nvidia.Gpu("A", facts["driver"])])
    monkeypatch.setattr(result, "_version", lambda *_: facts["version"])
    monkeypatch.setattr(result, "_hash_of_sources", lambda: facts["sources"])

    def blank():
        return result.Result(result.system(torch.device("cuda")), "plan", "title")

    result.folder().mkdir(parents=True)
    for fact in facts:
        result.write(blank())
        assert result.read(blank())
        facts[fact] += "0"
        assert result.read(blank()) is None
    result.write(blank())
    monkeypatch.setattr(torch, "__version__", "9.0")
    assert result.read(blank()) is None


def test_other_weights_share_a_result_and_other_dtypes_or_formats_do_not(trials):
    packed = tiny(SMALL)
    packed.lm_head.pack("weight", ops.quantize(packed.lm_head.weight, "int8"))
    counts = []
    for model in (tiny(SMALL), fakmodels.add_lora(fakmodels.build(SMALL)), tiny(SMALL).bfloat16(), packed):
        has_graphs(model)
        counts.append(len(trials))
    with torch.autocast("cpu"):
        has_graphs()
    assert [*counts, len(trials)] == [1, 1, 2, 3, 4]


def test_a_trial_that_never_ends_holds_up_no_other_process_for_ever(trials, monkeypatch, caplog):
    monkeypatch.setattr(proof, "_LONGEST_WAIT", 0)
    result.folder().mkdir(parents=True)
    with filelock.FileLock(result.folder() / "lock"):
        assert not has_graphs() and "another process" in complaint(caplog)
    assert has_graphs()


STARTS_WITH_OTHERS = """
import pathlib, sys, time, fakmodels
from fakmodels import proof
meeting, name = pathlib.Path(sys.argv[1]), sys.argv[2]
lock = proof.FileLock
proof.FileLock = lambda *arguments, **options: (meeting / f"waits-{name}").touch() or lock(*arguments, **options)
def trial(plan, blank):
    (meeting / f"tried-{name}").touch()
    while len(list(meeting.glob("waits-*"))) < 3:
        time.sleep(0.01)
    return blank.failed(name)
proof.child.run = trial
print(proof.settle(fakmodels.build("tiny-llama"), "generation").failure)
"""


@pytest.mark.slow
def test_processes_that_start_at_once_share_one_trial(tmp_path):
    commands = [[sys.executable, "-c", STARTS_WITH_OTHERS, tmp_path, name] for name in "abc"]
    processes = [subprocess.Popen(command, stdout=subprocess.PIPE, text=True) for command in commands]
    try:
        found = {process.communicate(timeout=300)[0].strip() for process in processes}
    finally:
        for process in processes:
            process.kill()
    (tried,) = tmp_path.glob("tried-*")
    assert found == {tried.name[-1]}
    assert json.loads(next(result.folder().glob("*.json")).read_text("utf-8"))["failure"] == tried.name[-1]


# The report


def test_verify_tries_again_and_prints_a_report_for_a_bug(gpu, tmp_path, capsys):
    folder = tmp_path / "model"
    fakmodels.save(tiny(SMALL), folder)
    arguments = ["verify", "--model", str(folder), "--tokens", "32", "--no-transformers", "--device", "cpu"]
    gpu.faults["RoPE"] = one_wrong_row
    gpu.slow = ("silu",)
    assert main(arguments) == 1
    report = capsys.readouterr().out
    assert f"torch          {torch.__version__}" in report and "Every stage agrees" in report
    for use, kind, ending in [("no", "RoPE", "gave wrong values"), ("no", "silu", "not faster"), ("yes", "loss", "32")]:
        assert any(f"  {use:6}{kind}" in line and line.endswith(ending) for line in report.splitlines()), report

    assert main(["verify", "--device", "cpu"]) == 0
    kept = capsys.readouterr().out
    assert len(gpu.trials) == 2 and "RoPE" in kept and set(kept.splitlines()) < set(report.splitlines())
    assert str(Path.home()) not in kept

    gpu.faults.clear()
    assert main(arguments) == 0 and len(gpu.trials) == 4
    new_process()
    assert not proof.settle(fakmodels.load(folder, "cpu"), "generation").fault and len(gpu.trials) == 4
