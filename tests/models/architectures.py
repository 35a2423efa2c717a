"""Compares each causal architecture of transformers on attnd with eager attention.

scripts/test-architectures runs this file, and describes its arguments.
"""

import argparse
import collections
import copy
import re
import sys
import warnings
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

import attnd
import attnd.transformers
import tiny_configs
from support import run_server

PAGE = Path(__file__).parents[2] / "docs/reference/models.md"
MARK = "<!-- scripts/test-architectures --write makes the rest of this page. -->"
MOST_PARAMETERS = 30_000_000
PROMPTS = 2 * tiny_configs.WINDOW + 3, 4
NEW_TOKENS = 5

# A refusal that quotes the first text gets the second on the page. Any other fails the run.
REASONS = {
    "reads keys or values": "The model computes with its cached K or V outside attention.",
    "0 leading pads in row 1": "Without an image, its mask shows the padding after the first pass. "
    "The cache doesn't store padding.",
    "MiniMax uses cache of its own": "The model takes only its own class of cache.",
    "block_indices: got a tensor": "Its sparse layers name blocks of keys, and give no mask.",
    "RecurrentGemma's convolution": "Its convolution mixes padding into real tokens. Prompts "
    "without padding run.",
}
WITHOUT_ATTENTION = {"falcon_mamba", "mamba", "mamba2", "rwkv", "xlstm"}
WITHOUT_CACHE = {"openai-gpt", "reformer", "xlnet"}
_ASSISTANT = "It only drafts tokens for another model, from that model's K and V."
_AUDIO = "It generates audio from a text encoder's output, and can't be built as a causal model."
# Any other architecture that fails with eager attention fails the run.
WITHOUT_EAGER = {
    "blt": "transformers can't make a cache from its config.",
    "gemma3n": "Its image encoder needs timm. Its text model is `gemma3n_text`.",
    "gemma4_assistant": _ASSISTANT,
    "gemma4_unified_assistant": _ASSISTANT,
    "musicgen": _AUDIO,
    "musicgen_melody": _AUDIO,
}

AGREES = "They agree with eager attention, with and without the cache"
BY_HAND = "They compute attention themselves, and agree with the cache"
UNCACHED = "They agree without the cache, and refuse it"
REFUSED = "They are refused"
NO_ATTENTION = "They have no attention"
NO_EAGER = "They don't run here even with eager attention"


class Outcome(NamedTuple):
    group: str
    reason: str = ""


def build(config, implementation):
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(
        copy.deepcopy(config), attn_implementation=implementation, dtype=torch.float32
    )
    for weights in model.parameters():
        if weights.is_floating_point() and not weights.any():  # A gate of zeros would hide a layer.
            weights.normal_(std=0.1)
    return model.eval()


def build_for_attnd(config):
    try:
        return build(config, "attnd")
    except attnd.Error:
        if "text_config" not in config.sub_configs:
            raise
    return build(config, {"text_config": "attnd"})


def generate(model, **options):
    """Returns the logits of each step, for a batch that is padded on the left."""
    mask = (torch.arange(max(PROMPTS)).flip(0) < torch.tensor(PROMPTS)[:, None]).long()
    ids = torch.randint(3, 100, mask.shape, generator=torch.Generator().manual_seed(0))
    result = model.generate(
        input_ids=ids * mask,
        attention_mask=mask,
        max_new_tokens=NEW_TOKENS,
        min_new_tokens=NEW_TOKENS,
        do_sample=False,
        use_cache=True,
        return_dict_in_generate=True,
        output_logits=True,
        **options,
    )
    return torch.stack(result.logits)


def run_eager(name):
    """Returns a tiny config, and its logits with eager attention."""
    config = tiny_configs.make(name)
    with torch.device("meta"):
        size = transformers.AutoModelForCausalLM.from_config(copy.deepcopy(config)).num_parameters()
    assert size <= MOST_PARAMETERS, f"the tiny model has {size} parameters"
    logits = generate(build(config, "eager"))
    assert not logits.isnan().any(), "the logits are NaN"
    return config, logits


def agree(logits, expected):
    return torch.allclose(logits, expected, rtol=1e-4, atol=1e-4)


def check_without_cache(model, expected, client):
    assert agree(generate(model), expected), "WRONG without the cache"
    attention = client.attention
    with mock.patch.object(client, "attention", lambda q, *x, **y: attention(0 * q, *x, **y)):
        assert not agree(generate(model), expected), "the logits don't depend on attnd's scores"


def check_with_cache(model, expected):
    with attnd.transformers.Cache(model.config) as cache:
        assert agree(generate(model, past_key_values=cache), expected), "WRONG with the cache"
        held = [set(row.lengths) for row in cache.server_caches]
    assert held == [{length + NEW_TOKENS - 1} for length in PROMPTS], f"the server holds {held}"


def check_by_hand(config, expected):
    """Such a model keeps its eager attention, which the cache follows."""
    model = build(config, "eager")
    check_with_cache(model, expected)
    step = attnd.transformers._rows.Rows.attend

    def blind(rows, layer, q, *others):
        return step(rows, layer, 0 * q, *others)

    with (
        mock.patch.object(attnd.transformers._rows.Rows, "attend", blind),
        attnd.transformers.Cache(model.config) as cache,
    ):
        logits = generate(model, past_key_values=cache)
    assert not agree(logits, expected), "the logits don't depend on attnd's scores"


def survey(name, client):
    try:
        config, expected = run_eager(name)
    except Exception:
        if name not in WITHOUT_EAGER:
            raise
        return Outcome(NO_EAGER, WITHOUT_EAGER[name])
    if name in WITHOUT_ATTENTION:
        return Outcome(NO_ATTENTION, "There is nothing for attnd to compute.")
    group = REFUSED
    try:
        try:
            model = build_for_attnd(config)
        except attnd.Error as error:
            if "computes attention itself" not in str(error):
                raise
            if name in WITHOUT_CACHE:
                return Outcome(REFUSED, "The model computes attention itself, and uses no `Cache`.")
            check_by_hand(config, expected)
            return Outcome(BY_HAND)
        check_without_cache(model, expected, client)
        group = UNCACHED
        check_with_cache(model, expected)
    except (attnd.Error, ValueError) as error:
        for quote, reason in REASONS.items():
            if quote in str(error):
                return Outcome(group, reason)
        raise
    return Outcome(AGREES)


def describe(outcomes):
    """Returns the page's text from the mark on."""
    groups = {x: {} for x in (AGREES, BY_HAND, UNCACHED, REFUSED, NO_ATTENTION, NO_EAGER)}
    for name, (group, reason) in outcomes.items():
        groups[group].setdefault(reason, []).append(f"`{name}`")
    counts = collections.Counter(outcome.group for outcome in outcomes.values())
    running = len(outcomes) - counts[NO_EAGER]
    cached = counts[AGREES] + counts[BY_HAND]
    lines = [
        MARK,
        "",
        f"transformers {transformers.__version__} has {len(outcomes)} causal architectures, of "
        f"which {running} run here with eager attention.",
        f"Of those, {cached} ({cached / running:.0%}) agree with it through the "
        f"server's cache, and {counts[UNCACHED]} more agree without the cache.",
    ]
    for group, reasons in groups.items():
        lines += ["", f"## {group}", ""]
        if group in (AGREES, BY_HAND):
            lines.append(re.sub(r"(.{1,99}),( |$)", r"\1,\n", ", ".join(reasons[""]) + ",")[:-2])
            continue
        lines += ["| architectures | reason |", "| --- | --- |"]
        lines += [f"| {', '.join(names)} | {reason} |" for reason, names in reasons.items()]
    return "\n".join(lines) + "\n"


def main():
    parser = argparse.ArgumentParser("scripts/test-architectures")
    parser.add_argument("--write", action="store_true")
    parser.add_argument("names", nargs="*")
    arguments = parser.parse_args()
    if unknown := set(arguments.names) - MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.keys():
        parser.error(f"transformers has no causal architecture named {min(unknown)!r}")
    if arguments.write and arguments.names:
        parser.error("--write needs all architectures")

    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    outcomes, failed = {}, []
    with run_server("--cache-drain-time", "1ms") as address, attnd.Client(address) as client:
        attnd.transformers.register(client)
        for name in arguments.names or MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:
            try:
                with torch.no_grad():
                    outcomes[name] = survey(name, client)
                print(f"{name}: {outcomes[name].reason or 'agrees'}", flush=True)
            except Exception as error:
                failed.append(name)
                print(f"{name}: FAILED: {type(error).__name__}: {error}", flush=True)
    if failed:
        sys.exit(f"failed: {' '.join(failed)}")
    if not arguments.names:
        page = PAGE.read_text()
        current = page[: page.index(MARK)] + describe(outcomes)
        if arguments.write:
            PAGE.write_text(current)
        elif page != current:
            sys.exit(f"{PAGE} is out of date: run scripts/test-architectures --write")


if __name__ == "__main__":
    main()
