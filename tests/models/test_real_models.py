"""Trained models give eager attention's greedy tokens through the server. They are downloaded."""

import contextlib
import functools
import subprocess
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import attnd
import attnd.transformers
from support import run_server

TOKENS = 64
PROMPTS = [
    "The history of the printing press begins in the fifteenth century, when",
    "Here is how to bake bread:",
]
RELEASE = "1d2968c"
PASSAGES, PASSAGE_TOKENS = 53, 1024
torch.set_num_threads(1)  # Its spinning threads would starve the server.

pytestmark = pytest.mark.filterwarnings("ignore:`past_key_values`")  # All releases take that name.


@pytest.fixture(scope="module", autouse=True)
def _server():
    with run_server(device="auto") as address, attnd.Client(address) as client:
        attnd.transformers.register(client)
        yield


@pytest.fixture(
    scope="module", params=["openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"]
)
def generate(request):
    tokenizer = AutoTokenizer.from_pretrained(request.param, padding_side="left")
    tokenizer.pad_token = tokenizer.eos_token
    inputs = tokenizer(PROMPTS, padding=True, return_tensors="pt")
    assert not inputs.attention_mask.all()

    @functools.cache
    def run(implementation, resident=False):
        model = AutoModelForCausalLM.from_pretrained(
            request.param, dtype=torch.float32, attn_implementation=implementation
        )
        cache = attnd.transformers.Cache(model.config) if resident else contextlib.nullcontext()
        with cache as past_key_values:
            result = model.generate(
                **inputs,
                past_key_values=past_key_values,
                do_sample=False,
                min_new_tokens=TOKENS,
                max_new_tokens=TOKENS,
                pad_token_id=tokenizer.pad_token_id,
                return_dict_in_generate=True,
                output_logits=True,
            )
            if resident:
                held = [set(row.info().lengths) for row in cache.server_caches]
                assert held == [{int(n) + TOKENS - 1} for n in inputs.attention_mask.sum(1)]
        return result.sequences[:, inputs.input_ids.shape[1] :], torch.stack(result.logits)

    return run


@pytest.mark.parametrize("resident", [False, True], ids=["stateless", "server cache"])
def test_greedy_tokens_are_those_of_eager_attention(generate, resident):
    expected_tokens, expected_logits = generate("eager")
    tokens, logits = generate("attnd", resident)
    print(f"largest difference in a logit: {(logits - expected_logits).abs().max():.1e}")
    assert tokens.shape == (len(PROMPTS), TOKENS)
    assert tokens.tolist() == expected_tokens.tolist()
    torch.testing.assert_close(logits, expected_logits, rtol=1e-4, atol=1e-3)


def test_an_fp8_cache_keeps_the_perplexity_within_a_percent_of_bfloat16s(monkeypatch):
    """One passage's rise varies by half a percent. So this takes all of the release's manual."""

    def git(*arguments):
        root = Path(__file__).parents[2]
        return subprocess.check_output(["git", *arguments], cwd=root, text=True)

    def linear(layer, x):  # It rounds as a GPU does. Most CPUs are slow at products in bfloat16.
        return torch.nn.functional.linear(x.float(), layer.weight.float()).bfloat16()

    monkeypatch.setattr(torch.nn.Linear, "forward", linear)
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    model = AutoModelForCausalLM.from_pretrained(
        name, dtype=torch.bfloat16, attn_implementation="attnd"
    )
    pages = [
        x for x in git("ls-tree", "--name-only", RELEASE, "docs/").split() if x.endswith(".md")
    ]
    text = git("show", *(f"{RELEASE}:{path}" for path in ["LICENSE", "README.md", *pages]))
    ids = AutoTokenizer.from_pretrained(name)(text, return_tensors="pt").input_ids[0]
    passages = ids[: PASSAGES * PASSAGE_TOKENS].view(PASSAGES, 1, PASSAGE_TOKENS)

    @torch.no_grad()
    def loss(passage, kv_dtype):
        with attnd.transformers.Cache(model.config, kv_dtype=kv_dtype) as cache:
            return model(passage, labels=passage, past_key_values=cache).loss

    rises = torch.stack([loss(each, "float8_e4m3fn") - loss(each, None) for each in passages])
    change = rises.mean().expm1().item()
    each = " ".join(f"{x:+.1%}" for x in rises.expm1().tolist())
    print(f"FP8 changes the perplexity by {change:+.2%}; by passage: {each}")
    assert 0 < abs(change) < 0.01
