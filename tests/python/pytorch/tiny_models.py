"""Small Hugging Face models with random weights, so that the tests need no network."""

import copy
import functools
import importlib

import pytest

from oracle import torch

transformers = pytest.importorskip("transformers")

needs_t5 = pytest.mark.skipif(
    not transformers.T5Model._supports_sdpa, reason="in this release T5 has attention of its own"
)


def needs_interface(name):
    models = importlib.import_module(f"transformers.models.{name}.modeling_{name}")
    reason = f"in this release {name} has attention of its own"
    return pytest.mark.skipif(not hasattr(models, "ALL_ATTENTION_FUNCTIONS"), reason=reason)


WINDOW = 6
_COMMON = dict(
    vocab_size=101, pad_token_id=0, bos_token_id=1, eos_token_id=None, initializer_range=0.2
)
_LLAMA = dict(
    num_hidden_layers=2,
    hidden_size=32,
    intermediate_size=32,
    num_attention_heads=4,
    num_key_value_heads=2,
    head_dim=16,
)
_LATENT = dict(
    num_hidden_layers=2,
    first_k_dense_replace=2,
    hidden_size=32,
    intermediate_size=32,
    num_attention_heads=4,
    num_key_value_heads=4,
    q_lora_rank=16,
    kv_lora_rank=16,
    qk_nope_head_dim=16,
    qk_rope_head_dim=8,
    v_head_dim=16,
)
_CONFIGS = {
    "gpt2": dict(n_layer=2, n_embd=32, n_head=2, scale_attn_by_inverse_layer_idx=True),
    "llama": _LLAMA,
    "gemma2": _LLAMA
    | dict(sliding_window=WINDOW, attn_logit_softcapping=1.5, query_pre_attn_scalar=9),
    "gpt_oss": _LLAMA | dict(sliding_window=WINDOW, num_local_experts=2, num_experts_per_tok=2),
    # Chunked attention, which is no band.
    "llama4_text": _LLAMA
    | dict(attention_chunk_size=WINDOW, intermediate_size_mlp=32, num_local_experts=2),
    # A layer of convolution, whose state is not K and V.
    "lfm2": _LLAMA | dict(layer_types=["conv", "full_attention"]),
    # Its last two layers attend to the K and V of the first two.
    "gemma3n_text": _LLAMA
    | dict(
        num_hidden_layers=4,
        num_kv_shared_layers=2,
        layer_types=["sliding_attention", "full_attention"] * 2,
        sliding_window=WINDOW,
        activation_sparsity_pattern=[0.0] * 4,
        vocab_size_per_layer_input=101,
        hidden_size_per_layer_input=8,
    ),
    # The same, and its full layers have fewer KV heads and a larger head dim.
    "gemma4_text": _LLAMA
    | dict(
        num_hidden_layers=4,
        num_kv_shared_layers=2,
        layer_types=["sliding_attention", "full_attention"] * 2,
        sliding_window=WINDOW,
        attention_k_eq_v=True,
        num_global_key_value_heads=1,
        global_head_dim=32,
        vocab_size_per_layer_input=101,
        hidden_size_per_layer_input=8,
    ),
    "deepseek_v3": _LATENT,
    # Only its second layer has latents that are too wide for the server.
    "dots3_note_text": _LATENT
    | dict(
        layer_types=["full_attention", "sliding_attention"],
        sliding_window=WINDOW,
        index_topk=5,
        index_head_dim=16,
        index_n_heads=16,
        swa_num_attention_heads=2,
        swa_num_key_value_heads=2,
        swa_q_lora_rank=16,
        swa_kv_lora_rank=600,
        swa_head_dim=24,
        swa_qk_nope_head_dim=16,
        swa_v_head_dim=16,
    ),
    # An indexer, which has keys of its own, chooses each query's keys.
    "deepseek_v32": _LATENT | dict(index_topk=5, index_head_dim=16, index_n_heads=16),
    # It joins the keys of its window with compressed ones.
    "deepseek_v4": dict(num_hidden_layers=3, hidden_size=32, moe_intermediate_size=32)
    | dict(num_attention_heads=4, head_dim=16, qk_rope_head_dim=8, q_lora_rank=16, o_lora_rank=16)
    | dict(o_groups=2, n_routed_experts=2, num_experts_per_tok=2, hc_sinkhorn_iters=2)
    | dict(index_topk=3, index_head_dim=16, index_n_heads=16, sliding_window=WINDOW)
    | dict(
        layer_types=[
            "heavily_compressed_attention",
            "compressed_sparse_attention",
            "sliding_attention",
        ]
    ),
    # Each layer has the state of a Mamba mixer besides its K and V.
    "falcon_h1": _LLAMA
    | dict(mamba_d_ssm=32, mamba_n_heads=2, mamba_d_state=4, mamba_chunk_size=8),
    # It repeats the heads of what its cache returns.
    "jetmoe": dict(num_hidden_layers=2, hidden_size=32, intermediate_size=32, kv_channels=8)
    | dict(num_key_value_heads=2, num_local_experts=2),
    # It attends twice, with halves of its cached V.
    "diffllama": _LLAMA,
    # It runs its middle layer twice, and adds a layer to its cache for that.
    "dory": _LLAMA
    | dict(num_hidden_layers=3, n_input_layers=1, n_output_layers=1)
    | dict(layer_types=["full_attention", "sliding_attention", "full_attention"])
    | dict(sliding_window=WINDOW),
    # It computes a mask of its own from the one that it is given, and from V.
    "doge": _LLAMA,
    "modernbert": dict(
        num_hidden_layers=2,
        hidden_size=32,
        intermediate_size=32,
        num_attention_heads=2,
        local_attention=WINDOW,
    ),
    "bert": dict(num_hidden_layers=2, hidden_size=32, intermediate_size=32, num_attention_heads=2),
    "t5": dict(num_layers=2, d_model=32, d_ff=32, d_kv=16, num_heads=2, decoder_start_token_id=0),
}
_AUTO_CLASSES = dict(
    bert="AutoModelForMaskedLM", modernbert="AutoModelForMaskedLM", t5="AutoModelForSeq2SeqLM"
)


@functools.cache
def pair(name):
    """The same model twice: with eager attention, and with attnd's."""
    if name not in transformers.CONFIG_MAPPING:
        pytest.skip(f"this release of transformers lacks {name}")
    if name == "deepseek_v32" and not hasattr(
        transformers.masking_utils, "build_attention_mask_from_topk"
    ):
        pytest.skip("attnd refuses this release's DeepSeek-V3.2")
    config = transformers.AutoConfig.for_model(name, **_COMMON | _CONFIGS[name])
    auto = getattr(transformers, _AUTO_CLASSES.get(name, "AutoModelForCausalLM"))
    models = []
    for implementation in ["eager", "attnd"]:
        torch.manual_seed(0)
        models.append(auto.from_config(copy.deepcopy(config), attn_implementation=implementation))
    return [model.eval() for model in models]


def prompts(*lengths, side="left"):
    generator = torch.Generator().manual_seed(sum(lengths))
    mask = torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]
    mask = (mask.flip(1) if side == "left" else mask).long()
    ids = torch.randint(2, 101, mask.shape, generator=generator)
    return dict(input_ids=ids * mask, attention_mask=mask)


def generate(model, inputs, tokens=2 * WINDOW, **options):
    return model.generate(
        **inputs,
        max_new_tokens=tokens,
        do_sample=False,
        return_dict_in_generate=True,
        output_logits=True,
        **options,
    )


def assert_same_logits(ours, expected):
    torch.testing.assert_close(ours, expected, rtol=1e-4, atol=1e-4)


def assert_same_generation(ours, expected):
    assert ours.sequences.tolist() == expected.sequences.tolist()
    assert_same_logits(ours.logits, expected.logits)
