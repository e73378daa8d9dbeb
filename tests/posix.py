"""The mark of a test that needs what Windows lacks."""

import os

import pytest

needs_posix = pytest.mark.skipif(os.name != "posix", reason="needs POSIX's signals, terminals or files")
