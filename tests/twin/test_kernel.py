import os
import subprocess
import sys

CALLEE = "from airtakt_twin.kernel import kernel\n@kernel(inline=True)\ndef inner():\n    return {}\n"
CALLER = """from airtakt_callee import inner
from airtakt_twin.kernel import kernel
@kernel
def outer():
    return inner()
"""
PROBE_SCRIPT = "from airtakt_caller import outer; print(outer(), len(outer.stats.cache_hits))"


def test_cached_code_is_reused_until_a_callee_in_another_file_changes(tmp_path):
    (tmp_path / "airtakt_caller.py").write_text(CALLER)
    environment = os.environ | {"XDG_CACHE_HOME": str(tmp_path), "HOME": str(tmp_path)}
    outputs = []
    for value in (1, 1, 22):
        (tmp_path / "airtakt_callee.py").write_text(CALLEE.format(value))
        outputs += subprocess.check_output(
            [sys.executable, "-c", PROBE_SCRIPT], cwd=tmp_path, env=environment
        ).split()
    assert [*map(int, outputs)] == [1, 0, 1, 1, 22, 0]
