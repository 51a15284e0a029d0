"""Expert parallelism for vLLM, which calls `register` in each of its processes."""

import os
from importlib.metadata import version

from ..plugins import require_version

SWITCH = "HMOE_VLLM"
SERIES = "0.32"


def register() -> None:
    """Does nothing unless the switch is 1."""
    switch = os.environ.get(SWITCH, "")
    if switch in ("", "0"):
        return
    if switch != "1":
        raise ValueError(f"hmoe: {SWITCH} is {switch!r}; it must be 0 or 1.")
    import vllm.envs

    require_version("vLLM", vllm.__version__, SERIES)
    # vLLM keys its compiled graphs by these variables, and would otherwise load one made without the switch.
    key = version("hmoe-torch")
    vllm.envs.environment_variables[SWITCH] = lambda: key

    from . import method  # noqa: F401 (importing it registers it)
