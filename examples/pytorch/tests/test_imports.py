"""Importing the package only registers, and a private name that is gone is an error where it is needed."""

import subprocess
import sys

import pytest

HOOK = "from transformers.distributed.expert_parallel import EPImplementationInterface as Names"
SCRIPTS = {
    "hmoe_first": f"""
import torch
from torch.nn.modules import module
from torch.optim.optimizer import _global_optimizer_pre_hooks as step_hooks
before = dict(vars(torch.nn.parallel.DistributedDataParallel))
import hmoe_torch
assert "transformers" not in sys.modules and "torch._dynamo" not in sys.modules
{HOOK}
assert "hmoe" in Names()
import transformers
dispatcher = hmoe_torch.Dispatcher(experts=1, top_k=1, hidden=1)
experts = hmoe_torch.SwiGLUExperts(torch.ones(1, 2, 1), torch.ones(1, 1, 1), dispatcher=dispatcher)
hmoe_torch.MoE(dispatcher, hmoe_torch.MIXTRAL, torch.nn.Linear(1, 1), experts)(torch.ones(1, 1))
assert not (step_hooks or module._global_module_registration_hooks)
assert before == vars(torch.nn.parallel.DistributedDataParallel)
assert "hmoe_torch" not in transformers.PreTrainedModel.save_pretrained.__code__.co_filename
assert not any("hmoe" in type(finder).__module__ for finder in sys.meta_path)
""",
    "transformers_first": f"{HOOK}; import hmoe_torch; assert 'hmoe' in Names()",
    "no_transformers_and_no_effects": """
sys.modules["transformers"] = None
import pytest, torch
from torch.fx.experimental.proxy_tensor import make_fx
del torch.library.CustomOpDef.register_effect
import hmoe_torch
route = lambda logits: hmoe_torch.route(logits, 1, hmoe_torch.MIXTRAL)[0]
assert route(torch.eye(2)).tolist() == [[0], [1]]
with pytest.raises(RuntimeError, match="hmoe: tracing or compiling .* needs CustomOpDef.register_effect"):
    make_fx(route, tracing_mode="fake")(torch.eye(2))
""",
}


@pytest.mark.parametrize("script", SCRIPTS)
def test_in_a_new_interpreter(script):
    run = subprocess.run(
        [sys.executable, "-c", f"import sys\n{SCRIPTS[script]}"], capture_output=True, text=True
    )
    assert run.returncode == 0, run.stderr
