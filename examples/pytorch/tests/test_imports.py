"""The hook is there in either order of imports, and the package needs no transformers."""

import subprocess
import sys

import pytest

HOOK = "from transformers.distributed.expert_parallel import EPImplementationInterface as Names"
LAZY = "assert 'transformers' not in sys.modules"
SCRIPTS = {
    "hmoe_first": f"import hmoe_torch; {LAZY}; {HOOK}; print('hmoe' in Names())",
    "transformers_first": f"{HOOK}; import hmoe_torch; print('hmoe' in Names())",
    "no_transformers": "sys.modules['transformers'] = None; import hmoe_torch; print(bool(hmoe_torch.MoE))",
}


@pytest.mark.parametrize("script", SCRIPTS)
def test_in_a_new_interpreter(script):
    run = subprocess.run(
        [sys.executable, "-c", f"import sys; {SCRIPTS[script]}"], capture_output=True, text=True
    )
    assert run.stdout.strip() == "True", run.stderr
