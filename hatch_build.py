"""The build hook: compiles the C kernels if it can, and puts ops/ and configs/ inside the wheel's one package."""

import runpy
import sysconfig
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface


class BuildHook(BuildHookInterface):
    def dependencies(self) -> list[str]:
        """A compiler, where the machine has none. It is installed for the build alone."""
        build = self._build_module()
        return [build["ZIG_PACKAGE"]] if build["needs_zig"]() else []

    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        root = Path(self.root)
        build = self._build_module()
        names = []
        try:
            features = build["processor_features"]()  # compiles the scalar build, without which no other is used
            names = [build["choose"](features)] if version == "editable" else build["BUILDS"]  # a wheel may travel
        except OSError as error:
            self.app.display_warning(f"The slower portable back end will be used: {error}")
        libraries = []
        for name in names:
            try:
                libraries.append(build["ensure_library"](name))
            except OSError as error:
                self.app.display_warning(f"The {name} kernels will be missing: {error}")
        if version == "editable":
            return
        for path in (
            *root.glob("ops/**/*.py"),
            *root.glob("ops/**/*.[ch]"),
            *root.glob("configs/**/*.toml"),
            *libraries,
        ):
            build_data["force_include"][str(path)] = f"fakmodels/{path.relative_to(root).as_posix()}"
        if libraries:
            build_data["pure_python"] = False
            build_data["tag"] = "py3-none-" + sysconfig.get_platform().replace("-", "_").replace(".", "_")

    def _build_module(self) -> dict[str, Any]:
        return runpy.run_path(str(Path(self.root) / "ops/backends/cpu/build.py"))
