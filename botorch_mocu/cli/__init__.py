"""The `botorch-mocu` command."""

from botorch_mocu.cli.commands import app

__all__ = ["app"]
