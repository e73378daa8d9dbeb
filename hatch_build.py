"""Compiles the C kernels while the package is built. Without a compiler the package is built all the same."""

import runpy
import sysconfig
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface


class CompileKernels(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        root = Path(self.root)
        build = runpy.run_path(str(root / "ops/backends/cpu/build.py"))
        try:
            libraries = [build["ensure_library"](name) for name in ("scalar", build["VECTOR_BUILD"]) if name]
        except OSError as error:
            self.app.display_warning(f"The slower portable back end will be used: {error}")
            return
        if version == "standard":
            build_data["artifacts"] += [f"/{library.relative_to(root).as_posix()}" for library in libraries]
            build_data["pure_python"] = False
            build_data["tag"] = "py3-none-" + sysconfig.get_platform().replace("-", "_").replace(".", "_")
