"""`python -m botorch_mocu` is the `botorch-mocu` command."""

from botorch_mocu.cli import app

app(prog_name="botorch-mocu")
