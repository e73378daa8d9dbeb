"""Running a Python file that the user has named."""

import importlib.util
import sys
import traceback
from pathlib import Path
from types import ModuleType

FAILURES = (Exception, SystemExit)  # a reward may run an answer's code, and that may call exit()


def run_file(path: Path) -> ModuleType:
    """It may import its neighbours, as a script does."""
    spec = importlib.util.spec_from_file_location(f"fakmodels_script_{path.stem}", path)
    if spec is None or spec.loader is None or not path.is_file():
        raise FileNotFoundError(f"{path} is not a .py file")
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    sys.path.append(str(path.parent.resolve()))
    try:
        spec.loader.exec_module(module)
    except FAILURES as error:
        raise ValueError(f"cannot run {path}: {described(error)}") from error
    return module


def described(error: BaseException) -> str:
    frame = traceback.extract_tb(error.__traceback__)[-1]
    where = "" if isinstance(error, SyntaxError) else f" ({Path(frame.filename).name}, line {frame.lineno})"
    return f"{type(error).__name__}: {error!s:.200}".removesuffix(": ") + where
