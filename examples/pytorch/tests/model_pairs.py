"""Each way to split experts over ranks, beside the same model in plain PyTorch on one rank."""

import copy

import torch
from small_models import VOCABULARY, random_model
from torch import nn
from torch.nn import functional

import hmoe_torch as hmoe

HIDDEN, INNER, TOP_K = 16, 8, 2


class AllExperts(nn.Module):
    def forward(self, tokens, weights):
        gate, up = torch.einsum("...h,eih->...ei", tokens, self.gate_up).chunk(2, -1)
        return torch.einsum("...ei,ehi,...e->...h", functional.silu(gate) * up, self.down, weights)


class WholeLayer(nn.Module):
    """The definition: every expert on every token, weighted by the renormalised top k."""

    def __init__(self, experts):
        super().__init__()
        self.router = nn.Linear(HIDDEN, experts)
        self.experts = AllExperts()
        self.experts.gate_up = nn.Parameter(torch.randn(experts, 2 * INNER, HIDDEN) / 4)
        self.experts.down = nn.Parameter(torch.randn(experts, HIDDEN, INNER) / 4)

    def forward(self, tokens):
        logits = self.router(tokens)
        best = logits.topk(TOP_K)
        weights = torch.zeros_like(logits).scatter(-1, best.indices, best.values.softmax(-1))
        return self.experts(tokens, weights)


class Net(nn.Module):
    def __init__(self, experts):
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY, HIDDEN)
        self.layers = nn.ModuleList(WholeLayer(experts) for _ in range(2))
        self.head = nn.Linear(HIDDEN, VOCABULARY)

    def forward(self, input_ids, labels=None):
        states = self.embedding(input_ids)
        for layer in self.layers:
            states = states + layer(states)
        logits = self.head(states)
        if labels is None:
            return {"logits": logits}
        return {"loss": functional.cross_entropy(logits.flatten(0, 1), labels.flatten()), "logits": logits}


class OwnExperts(nn.Module):
    """As a user would write them: those with no rows do not run."""

    def __init__(self, gate_up, down):
        super().__init__()
        self.gate_up, self.down = nn.Parameter(gate_up), nn.Parameter(down)

    def forward(self, rows, plan):
        outputs = [rows.new_empty(0, HIDDEN)]
        for expert, segment in enumerate(rows.split(plan.host_counts)):
            if len(segment) > 0:
                gate, up = (segment @ self.gate_up[expert].T).chunk(2, 1)
                outputs.append((functional.silu(gate) * up) @ self.down[expert].T)
        return torch.cat(outputs)


class ListOfExperts(nn.ModuleList):
    """A module for each expert, as FastMoE and DeepSpeed have."""

    def forward(self, rows, plan):
        return torch.cat(
            [expert(part) for expert, part in zip(self, rows.split(plan.host_counts), strict=True)]
        )


class OwnLayer(nn.Module):
    """`SwiGLUExperts` between the functions, with no `MoE`."""

    def __init__(self, dispatcher, gate, router, experts):
        super().__init__()
        self.dispatcher, self.gate, self.router, self.experts = dispatcher, gate, router, experts

    def forward(self, states):
        tokens = states.flatten(0, -2)
        plan = self.dispatcher.plan(*hmoe.route(self.router(tokens), TOP_K, self.gate))
        return hmoe.combine(plan, self.experts(hmoe.dispatch(plan, tokens), plan)).view_as(states)


def built(layer_class, experts_class, experts=8):
    def make(seed=0, layer_options=None, **options):
        torch.manual_seed(seed)
        whole = Net(experts)
        split = copy.deepcopy(whole)
        options.setdefault("max_tokens", 32)
        dispatcher = hmoe.Dispatcher(experts=experts, top_k=TOP_K, hidden=HIDDEN, **options)
        for i, layer in enumerate(split.layers):
            own = (tensor.detach()[dispatcher.local_experts] for tensor in layer.experts.parameters())
            split.layers[i] = layer_class(
                dispatcher, hmoe.MIXTRAL, layer.router, experts_class(*own), **layer_options or {}
            )
        return whole, split

    return make


class WholeListLayer(nn.Module):
    def __init__(self, router, experts):
        super().__init__()
        self.router, self.experts = router, nn.ModuleList(experts)

    def forward(self, tokens):
        logits = self.router(tokens)
        best = logits.topk(TOP_K)
        weights = torch.zeros_like(logits).scatter(-1, best.indices, best.values.softmax(-1))
        return sum(expert(tokens) * weights[..., [e]] for e, expert in enumerate(self.experts))


def with_separate_modules(seed=0, experts=8, **layer_options):
    """The two have other names for their parameters, so compare their logits."""
    torch.manual_seed(seed)
    whole = Net(experts)
    for i, layer in enumerate(whole.layers):
        whole.layers[i] = WholeListLayer(layer.router, [nn.Linear(HIDDEN, HIDDEN) for _ in range(experts)])
    split, dispatcher = copy.deepcopy(whole), hmoe.Dispatcher(experts=experts, top_k=TOP_K, hidden=HIDDEN)
    for i, layer in enumerate(split.layers):
        own = ListOfExperts(layer.experts[e] for e in dispatcher.local_experts)
        split.layers[i] = hmoe.MoE(dispatcher, hmoe.MIXTRAL, layer.router, own, **layer_options)
    return whole, split


def swapped(kind, **changes):
    def make(seed=0, **options):
        whole = random_model(kind, seed, use_cache=False, **changes)
        split = copy.deepcopy(whole)
        hmoe.swap_moe_blocks(split, **options)
        return whole, split

    return make


PAIRS = {
    "moe": built(hmoe.MoE, hmoe.SwiGLUExperts),
    "swiglu_alone": built(OwnLayer, hmoe.SwiGLUExperts),
    "moe_with_10_own_experts": built(hmoe.MoE, OwnExperts, experts=10),
    "moe_with_3_experts": built(hmoe.MoE, hmoe.SwiGLUExperts, experts=3),
    "swapped": swapped("mixtral"),
}


def layers_of(model):
    return model.layers if isinstance(model, Net) else model.model.layers


def logits_of(model, text):
    return model(text)["logits"]
