"""Times greedy generation by docs/examples/gpt2.py beside `transformers`, and compares what they compute.

    python tests/benchmarks/generation.py cuda [--model openai-community/gpt2] [--tokens 200]

Without --model it needs no network: GPT-2's 124 million weights are random. Both libraries work in float32
on one text, with a key-value cache. A time covers the whole call, from the prompt to the tokens on the host;
rounds alternate and the best counts. It fails if the logits or the tokens differ.
"""

import argparse
import runpy
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import torch
import transformers

import adjoin as aj

gpt2 = SimpleNamespace(**runpy.run_path(str(Path(__file__).parents[2] / "docs/examples/gpt2.py")))
TOLERANCE = 1e-3


def models(name):
    """The same weights in adjoin and in `transformers`."""
    if name:
        folder = gpt2.find(name)
        return gpt2.load(folder), transformers.GPT2LMHeadModel.from_pretrained(folder)
    torch.manual_seed(0)
    # With the usual, smaller weights, the text would repeat one token and its comparison prove little.
    theirs = transformers.GPT2LMHeadModel(transformers.GPT2Config(initializer_range=0.05))
    state = {key: value.numpy() for key, value in theirs.state_dict().items()}
    return gpt2.from_state(theirs.config.to_dict(), state), theirs


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("device", choices=["cpu", "cuda"])
    parser.add_argument("--model", help="a name on the hub or a folder (default: random weights)")
    parser.add_argument("--prompt", type=int, default=32, help="its length in tokens (default: 32)")
    parser.add_argument("--tokens", type=int, default=200, help="how many to generate (default: 200)")
    parser.add_argument("--rounds", type=int, default=5, help="after the first call (default: 5)")
    args = parser.parse_args()

    with aj.device(args.device):
        ours, theirs = models(args.model)
    theirs.to(args.device).eval()
    theirs.generation_config.eos_token_id = None  # both make all the tokens
    prompt = np.random.default_rng(0).integers(0, theirs.config.vocab_size, args.prompt).tolist()
    if args.model:  # real weights get real words
        tokenizer = gpt2.load_tokenizer(gpt2.find(args.model))
        prompt = np.resize(tokenizer.encode(__doc__).ids, args.prompt).tolist()

    def their_text():
        ids = torch.tensor([prompt], device=args.device)
        text = theirs.generate(
            ids, attention_mask=torch.ones_like(ids), max_new_tokens=args.tokens, do_sample=False
        )
        return text[0, len(prompt) :].tolist()

    calls = {"adjoin": lambda: gpt2.generate(ours, prompt, args.tokens), "transformers": their_text}
    texts, times = {}, {name: [] for name in calls}
    for name in [*calls] * (1 + max(args.rounds, 1)):
        start = time.perf_counter()
        texts[name] = calls[name]()
        times[name].append(time.perf_counter() - start)
    best = {name: min(seconds[1:]) for name, seconds in times.items()}
    print(f"transformers {transformers.__version__}, torch {torch.__version__}")
    for name, seconds in best.items():
        print(f"{name:<13}{1e3 * seconds / args.tokens:8.3f} ms a token; first call {times[name][0]:.1f} s")
    speedup = best["transformers"] / best["adjoin"]
    print(f"adjoin is {speedup:.2f} times as fast; traces of its step: {gpt2.advance.traces}")

    whole = [prompt + texts["transformers"]]
    with aj.no_grad(), torch.no_grad():
        logits = ours(aj.asarray(whole, device=args.device)).numpy()
        gap = np.abs(logits - theirs(torch.tensor(whole, device=args.device)).logits.cpu().numpy()).max()
    same = sum(a == b for a, b in zip(*texts.values(), strict=True))
    print(f"the logits differ by at most {gap:.1e}")
    print(f"{same} of {args.tokens} tokens agree, in a text of {len(set(texts['adjoin']))} distinct ones")
    if not gap <= TOLERANCE or same < args.tokens:
        sys.exit("error: the two libraries disagree")


if __name__ == "__main__":
    main()
