import subprocess
import sys


def test_registering_commands_imports_no_slow_package():
    code = "import sys, airtakt.cli.main; print(*sys.modules)"
    imported_modules = set(subprocess.check_output([sys.executable, "-c", code], text=True).split())
    assert "airtakt.cli.commands.train" in imported_modules
    assert not imported_modules & {"airtakt_twin", "grpc", "numba", "numpy", "torch"}
