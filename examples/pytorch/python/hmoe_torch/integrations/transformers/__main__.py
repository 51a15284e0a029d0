"""Prints the model types for which the installed transformers has an expert-parallel plan."""

from transformers import CONFIG_MAPPING

from ...ops.private import member

for kind, config in sorted(CONFIG_MAPPING.items()):
    if (
        "ep_dispatch_experts"
        in (member(config, "base_model_ep_plan", "listing the model types") or {}).values()
    ):
        print(kind)
