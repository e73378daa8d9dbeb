"""What Windows lacks or forbids, checked on any system."""

import ast
import os
from pathlib import Path

import pytest
import torch

import fakmodels
from fakmodels.checkpoint.output_dir import remove_model
from fakmodels.checkpoint.safetensors.reading import open_file, pieces
from fakmodels.checkpoint.safetensors.writing import write_tensors
from fakmodels.utils import files

ROOT = Path(__file__).parents[2]
POSIX_MODULES = {"curses", "fcntl", "grp", "posix", "pty", "pwd", "readline", "resource", "syslog", "termios", "tty"}
POSIX_NAMES = {
    "os": "fork forkpty getpgid geteuid getuid killpg mkfifo nice openpty pread register_at_fork sched_getaffinity "
    "setsid statvfs sysconf ttyname uname wait wait4 O_DIRECTORY O_NOFOLLOW O_NONBLOCK WNOHANG",
    "signal": "alarm setitimer strsignal pthread_kill SIGALRM SIGBUS SIGCHLD SIGHUP SIGKILL SIGPIPE SIGQUIT SIGSTOP "
    "SIGUSR1",
    "mmap": "MADV_DONTNEED MADV_WILLNEED MAP_ANONYMOUS MAP_PRIVATE MAP_SHARED PROT_READ PROT_WRITE",
    "socket": "AF_UNIX SO_REUSEPORT TCP_USER_TIMEOUT",
}


def trees(*folders):
    for folder in folders:
        for path in sorted((ROOT / folder).rglob("*.py")):
            yield path.relative_to(ROOT).as_posix(), ast.parse(path.read_text(encoding="utf-8"))


def run_on_import(node):
    """The nodes outside the bodies of functions."""
    yield node
    for field, value in ast.iter_fields(node):
        if field == "body" and isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda):
            continue
        for child in value if isinstance(value, list) else [value]:
            if isinstance(child, ast.AST):
                yield from run_on_import(child)


def posix_in(nodes):
    """The modules and names that are used, and that neither `hasattr` nor a test of the platform asks about."""
    used, asked = set(), set()
    for node in nodes:
        match node:
            case ast.Import(names=names):
                used |= {alias.name for alias in names} & POSIX_MODULES
            case ast.ImportFrom(module=module, names=names, level=0):
                used |= {module} & POSIX_MODULES
                used |= {alias.name for alias in names} & set(POSIX_NAMES.get(module, "").split())
            case ast.Attribute(value=ast.Name(id=module), attr=name) if name in POSIX_NAMES.get(module, "").split():
                used.add(name)
            case ast.Call(func=ast.Name(id="hasattr"), args=[_, ast.Constant(value=name)]):
                asked.add(name)
            case ast.If(test=test, body=body) if ast.unparse(test) == "sys.platform != 'win32'":
                asked |= posix_in(inner for statement in body for inner in ast.walk(statement))
    return used - asked


def in_the_locales_encoding(node):
    """Whether it is a call that reads or writes text, and names no encoding nor what to do with other bytes."""
    if not isinstance(node, ast.Call) or any(keyword.arg in ("encoding", "errors") for keyword in node.keywords):
        return False
    name = getattr(node.func, "attr", None)
    texts = {each.value for each in node.args if isinstance(each, ast.Constant)}
    opens_text = "open" in (name, getattr(node.func, "id", None)) and texts & {"r", "w", "a", "x", "r+", "w+"}
    starts_process = name in ("run", "Popen", "check_output") and any(each.arg == "text" for each in node.keywords)
    return name in ("read_text", "write_text") or bool(opens_text) or starts_process


def test_the_checks_see_what_they_look_for():
    tree = ast.parse("import pty\n@mark(os.openpty)\ndef f():\n  os.fork()\n  hasattr(signal, 'SIGHUP'), signal.SIGHUP")
    assert posix_in(run_on_import(tree)) == {"pty", "openpty"}
    assert posix_in(ast.walk(tree)) == {"pty", "openpty", "fork"}
    calls = ["p.read_text()", "p.open('a')", "p.open('rb')", "p.write_text(x, encoding='utf-8')"]
    assert [in_the_locales_encoding(ast.parse(call).body[0].value) for call in calls] == [True, True, False, False]


def test_the_package_uses_nothing_of_posix_without_asking():
    assert {name: found for name, tree in trees("fakmodels", "ops") if (found := posix_in(ast.walk(tree)))} == {}


def test_every_test_and_example_imports_without_posix():
    sources = trees("tests", "examples", "benchmarks")
    assert {name: found for name, tree in sources if (found := posix_in(run_on_import(tree)))} == {}


def test_the_package_names_the_encoding_of_all_text():
    linuxs_own = ("fakmodels/utils/devices.py", "fakmodels/cli/options.py")  # they read a control group's numbers
    for name, tree in trees("fakmodels", "ops"):
        lines = [node.lineno for node in ast.walk(tree) if in_the_locales_encoding(node)]
        assert not lines or name in linuxs_own, f"{name} names no encoding at {lines}"


def test_pieces_map_only_themselves(tmp_path, monkeypatch):
    """Windows sets memory aside for all that is mapped."""
    monkeypatch.setattr("fakmodels.checkpoint.safetensors.reading._PIECE_BYTES", 100_000)
    matrix = torch.randn(1001, 301)
    write_tensors(tmp_path / "file", {"matrix": matrix})
    stored = open_file(tmp_path / "file")["matrix"]
    parts = list(pieces(stored))
    assert torch.equal(torch.cat(parts), matrix)
    assert max(part.untyped_storage().nbytes() for part in parts) <= 100_000
    assert "_whole" not in vars(stored.file)


@pytest.fixture
def hold(monkeypatch):
    """hold(path, tries) makes so many attempts to move the file fail, as they do on Windows while it is open."""
    left, replace = {}, os.replace

    def refusing(source, target):
        for path in map(Path, (source, target)):
            if left.get(path, 0) > 0:
                left[path] -= 1
                error = PermissionError("it is being used by another process")
                error.winerror = 32
                raise error
        replace(source, target)

    monkeypatch.setattr(os, "replace", refusing)
    return left.__setitem__


def test_a_file_that_is_open_for_a_moment_is_waited_for(tmp_path, hold):
    files.write_json(tmp_path / "file", {"version": 1})
    hold(tmp_path / "file", 2)
    files.write_json(tmp_path / "file", {"version": 2})
    assert files.read_settings(tmp_path / "file") == {"version": 2}


@pytest.mark.parametrize("way", ["save", "remove"])
def test_a_folder_with_a_shard_in_use_is_refused_and_left_whole(checkpoint, tmp_path, monkeypatch, hold, way):
    monkeypatch.setattr("fakmodels.checkpoint.saving.SHARD_BYTES", 50_000)
    monkeypatch.setattr(files, "_PATIENCE_SECONDS", 0)
    model = fakmodels.load(checkpoint("llama"), "cpu")
    fakmodels.save(model, tmp_path)
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    *_, _, last = sorted(tmp_path.glob("*.safetensors"))
    hold(last, 100)
    with pytest.raises(PermissionError, match=f"{last.name} is in use"):
        fakmodels.save(model.half(), tmp_path) if way == "save" else remove_model(tmp_path)
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before
