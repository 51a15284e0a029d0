"""`vllm serve` with hmoe, in its default compile mode, against vLLM alone on one rank."""

import functools
from concurrent.futures import ThreadPoolExecutor

import huggingface_hub
import pytest
import tokenizers
import torch
import transformers
from vllm_server import GRANITE, serve

WORDS = 256
SIZES = {
    "vocab_size": WORDS,
    "hidden_size": 128,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "num_experts_per_tok": 2,
    "initializer_range": 0.1,  # so that the experts matter to the result
}
# Four ranks share six experts unevenly. With both kinds of parallelism, Granite splits an engine's tokens
# among its ranks, and Qwen2-MoE, which has a shared expert, does not.
SMALL_MODELS = {
    "small_granite": transformers.GraniteMoeConfig(num_local_experts=6, **SIZES),
    "small_qwen": transformers.Qwen2MoeConfig(
        num_experts=6, moe_intermediate_size=64, shared_expert_intermediate_size=128, **SIZES
    ),
}
TEXTS = [
    "A mixture of experts sends each token to a few of its many small networks, and then adds up what they "
    "return. The capital of France is",
    "Monday, Tuesday, Wednesday, Thursday,",
]
NEW_TOKENS = 4


def save_small_model(name, folder):
    torch.manual_seed(0)
    transformers.AutoModelForCausalLM.from_config(SMALL_MODELS[name]).save_pretrained(folder)
    letters = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE({c: n for n, c in enumerate(letters)}, []))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel()
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(folder)
    return folder


def answer(server, prompt, engine=None):
    """The new tokens, and the log-probabilities of the prompt's and the new ones."""
    reply = server.complete(prompt, NEW_TOKENS, engine, echo=True, logprobs=0, return_token_ids=True)
    return reply["token_ids"], torch.tensor(reply["logprobs"]["token_logprobs"][1:])


@pytest.fixture(scope="module")
def one_rank(tmp_path_factory):
    @functools.cache
    def run(name):
        folder = tmp_path_factory.mktemp(name)
        if name in SMALL_MODELS:
            model, flags = save_small_model(name, folder / "model"), "--dtype float32"
            prompts = [list(range(3, 200, 9)), [7, 1, 250]]
        elif isinstance(huggingface_hub.try_to_load_from_cache(GRANITE, "config.json"), str):
            model, flags, prompts = GRANITE, "", TEXTS
        else:
            pytest.skip(f"{GRANITE} has not been downloaded")
        with serve(model, f"{flags} --enforce-eager") as server:
            server.on_workers("record_blocks")
            answers = [answer(server, prompt) for prompt in prompts]
            server.on_workers("save_blocks", folder / "blocks.pt")
        return model, flags, prompts, answers, folder / "blocks.pt"

    return run


def check_answer(name, got, wanted):
    if name in SMALL_MODELS:
        assert got[0] == wanted[0]
        torch.testing.assert_close(got[1], wanted[1], rtol=0, atol=1e-3)
    else:
        # In bfloat16, rounding changes some tokens' experts, and soon the text, as with any parallelism.
        difference = (got[1] - wanted[1])[: 1 - NEW_TOKENS].abs().mean().item()
        print(f"The log-probabilities differ by {difference:.3f} on average.")
        assert got[0][0] == wanted[0][0] and difference < 0.15


@pytest.mark.parametrize(
    ("name", "engines", "ranks_each"),
    [
        ("small_qwen", 2, 1),
        ("small_qwen", 1, 2),
        ("small_qwen", 2, 2),
        ("small_granite", 2, 2),
        ("trained", 2, 1),
        ("trained", 1, 2),
        ("trained", 2, 2),
    ],
)
def test_serving(one_rank, tmp_path, name, engines, ranks_each):
    model, flags, prompts, answers, blocks = one_rank(name)
    flags += f" --enable-expert-parallel --data-parallel-size {engines} --tensor-parallel-size {ranks_each}"
    with serve(model, flags, hmoe=True) as server:
        server.on_workers("replay_blocks", blocks, tmp_path)
        reports = [torch.load(file) for file in tmp_path.glob("*.errors")]
        assert [report["mover"] for report in reports] == ["ByChoice"] * engines * ranks_each
        worst = torch.tensor([report["errors"] for report in reports]).max().item()
        print(
            f"The worst layer of {name} on {engines} x {ranks_each} ranks is off by {worst:.1e} of its norm."
        )
        assert worst < (1e-5 if name in SMALL_MODELS else 1e-2)

        for engine in range(engines):  # while any other is idle
            check_answer(name, answer(server, prompts[0], engine), answers[0])
        with ThreadPoolExecutor() as threads:
            together = threads.map(functools.partial(answer, server), prompts, [0, engines - 1])
            for got, wanted in zip(together, answers, strict=True):
                check_answer(name, got, wanted)
