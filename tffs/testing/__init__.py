"""The conformance suite for plugins. Needs pytest. See docs/plugins.md."""

import pytest as _pytest

_pytest.register_assert_rewrite(
    *(f"{__name__}.{name}" for name in ("base", "contract", "files", "names", "shortcuts"))
)

from tffs.testing.suite import ConformanceSuite  # noqa: E402 (after the modules are registered)

__all__ = ["ConformanceSuite"]
