"""Loads GPT-2, fine-tunes it if asked, and continues a prompt.

    pip install huggingface_hub tokenizers
    python docs/examples/gpt2.py "The capital of France is" [--tokens 40] [--temperature 0.8]
    python docs/examples/gpt2.py "Once" --fine-tune book.txt --steps 200 --save my-gpt2

--model is a name on the Hugging Face hub, or a folder with config.json, model.safetensors and
tokenizer.json, such as one that --save wrote. GPT-2 is by Radford et al. of OpenAI (MIT licence).
"""

import argparse
import json
import shutil
import sys
from pathlib import Path

import adjoin as aj
from adjoin import nn, optim
from adjoin.nn import functional as F

FILES = CONFIG, WEIGHTS, TOKENIZER = "config.json", "model.safetensors", "tokenizer.json"
ASSUMED = {
    "activation_function": "gelu_new",
    "tie_word_embeddings": True,
    "scale_attn_weights": True,
    "scale_attn_by_inverse_layer_idx": False,
}


class Projection(nn.Module):
    """A linear layer whose weight is (in, out), as GPT-2's files have it."""

    def __init__(self, inputs, outputs):
        self.weight = nn.Parameter(aj.zeros((inputs, outputs)))
        self.bias = nn.Parameter(aj.zeros(outputs))

    def forward(self, x):
        return F.linear(x, self.weight.T, self.bias)


class Attention(nn.Module):
    def __init__(self, width, heads):
        self.heads = heads
        self.c_attn, self.c_proj = Projection(width, 3 * width), Projection(width, width)

    def forward(self, x, positions, cache):
        batch, length, _ = x.shape
        q, k, v = self.c_attn(x).reshape(batch, length, 3, self.heads, -1).permute(2, 0, 3, 1, 4)
        if cache is None:
            y = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        else:  # the cache keeps its size, and a mask hides the part that is not written yet
            keys, values = cache
            keys[:, :, positions] = k
            values[:, :, positions] = v
            visible = aj.arange(keys.shape[2], device=x.device) <= positions[:, None]
            y = F.scaled_dot_product_attention(q, keys, values, visible)
        return self.c_proj(y.swapaxes(1, 2).reshape(x.shape))


class Block(nn.Module):
    def __init__(self, width, heads, hidden, eps, dropout):
        self.ln_1, self.attn = nn.LayerNorm(width, eps), Attention(width, heads)
        self.ln_2, self.drop = nn.LayerNorm(width, eps), nn.Dropout(dropout)
        self.mlp = nn.Sequential(
            {"c_fc": Projection(width, hidden), "act": nn.GELU("tanh"), "c_proj": Projection(hidden, width)}
        )

    def forward(self, x, positions, cache):
        x = x + self.drop(self.attn(self.ln_1(x), positions, cache))
        return x + self.drop(self.mlp(self.ln_2(x)))


class GPT2(nn.Module):
    """From tokens (batch, length) to the logits of each next token."""

    def __init__(self, config):
        width, eps, dropout = config["n_embd"], config["layer_norm_epsilon"], config["resid_pdrop"]
        self.heads, hidden = config["n_head"], config.get("n_inner") or 4 * width
        self.wte = nn.Embedding(config["vocab_size"], width)
        self.wpe = nn.Embedding(config["n_positions"], width)
        self.h = nn.ModuleList(
            Block(width, self.heads, hidden, eps, dropout) for _ in range(config["n_layer"])
        )
        self.ln_f = nn.LayerNorm(width, eps)

    def forward(self, tokens, start=0, caches=None):
        """With `caches`, the tokens continue a text at `start`, and only the last gets logits."""
        positions = start + aj.arange(tokens.shape[1], device=tokens.device)
        x = self.wte(tokens) + self.wpe(positions)
        for block, cache in zip(self.h, caches or [None] * len(self.h)):
            x = block(x, positions, cache)
        return F.linear(self.ln_f(x[:, -1] if caches else x), self.wte.weight)


def from_state(config, state):
    """The model with the weights of `transformers`' GPT2Model or GPT2LMHeadModel, on the default device."""
    if config.get("model_type") != "gpt2":
        raise ValueError(f"this example needs a model of the type gpt2, not {config.get('model_type')}")
    for name, value in ASSUMED.items():
        if config.get(name, value) != value:
            raise ValueError(f"this example needs a model whose {name} is {value}, not {config[name]}")
    with nn.zero_init():
        model = GPT2(config)
    # Files may also hold causal masks, and the embedding again as the last layer.
    spare = ".attn.bias", ".attn.masked_bias", "lm_head.weight"
    model.load_state_dict(
        {k.removeprefix("transformer."): v for k, v in state.items() if not k.endswith(spare)}
    )
    return model.eval()


def find(name):
    """The folder `name`, or else that of the hub's model of this name."""
    if Path(name).is_dir():
        return Path(name)
    from huggingface_hub import snapshot_download

    return Path(snapshot_download(name, allow_patterns=list(FILES)))


def load(folder):
    return from_state(json.loads((folder / CONFIG).read_text("utf-8")), aj.load(folder / WEIGHTS))


@aj.no_grad()
def predict(model, caches, tokens, start, temperature):
    """The token that follows `tokens`, which stand at `start` in the text."""
    logits = model(tokens, start, caches)
    return aj.random.categorical(logits / temperature) if temperature else logits.argmax(axis=-1)


@aj.compile  # the position is a tensor and no shape changes, so one trace serves the whole text
def advance(model, caches, text, position, temperature):
    text[:, position + 1] = predict(model, caches, text[:, position][:, None], position, temperature)
    position += 1


def generate(model, prompt, count, temperature=0.0):
    """The `count` tokens that follow the list `prompt`. At a temperature of 0, each is the likeliest."""
    limit, width = model.wpe.weight.shape
    if not prompt or count < 1 or len(prompt) + count > limit:
        raise ValueError(
            f"the prompt has {len(prompt)} tokens and {count} are to follow: "
            f"each must be at least 1, and together at most {limit}"
        )
    room = min(-(-(len(prompt) + count) // 256) * 256, limit)  # few sizes, so that texts share a trace
    with model.wte.weight.device:
        shape, dtype = (1, model.heads, room, width // model.heads), model.wte.weight.dtype
        caches = [(aj.zeros(shape, dtype=dtype), aj.zeros(shape, dtype=dtype)) for _ in model.h]
        text, position = aj.asarray([prompt + [0] * (room - len(prompt))]), aj.asarray(len(prompt))
    # The whole prompt fills the cache in one pass. That is eager, where a new length compiles nothing.
    text[:, position] = predict(model, caches, aj.asarray([prompt], device=text.device), 0, temperature)
    for _ in range(count - 1):
        advance(model, caches, text, position, temperature)
    return text.tolist()[0][len(prompt) : len(prompt) + count]


@aj.compile
def train_step(model, opt, tokens, batch, length):
    starts = aj.random.randint(0, len(tokens) - length, (batch, 1))
    windows = tokens[starts + aj.arange(length + 1)]
    loss = F.cross_entropy(model(windows[:, :-1]), windows[:, 1:], axis=-1)
    opt.step(loss.backward(), max_norm=1.0)
    return loss


def fine_tune(model, tokens, steps, rate=5e-5, batch=4, length=128):
    """Trains on random windows of the list `tokens`, and yields each step's loss."""
    length = min(length, len(model.wpe.weight))
    if len(tokens) <= length:
        raise ValueError(
            f"the text is too short: it has {len(tokens)} tokens, and training needs {length + 1}"
        )
    opt, data = optim.AdamW(model.parameters(), lr=rate), aj.asarray(tokens)
    model.train()
    for _ in range(steps):
        yield train_step(model, opt, data, batch, length)
    model.eval()


def save(model, source, folder):
    """Writes a folder that this example and `transformers` can load."""
    folder.mkdir(parents=True, exist_ok=True)
    aj.save(folder / WEIGHTS, model.state_dict())
    if not folder.samefile(source):
        for name in CONFIG, TOKENIZER:
            shutil.copyfile(source / name, folder / name)


def load_tokenizer(folder):
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_str((folder / TOKENIZER).read_text("utf-8"))
    return tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer  # tokenizers 1.0 needs it


def run(args):
    folder = find(args.model)
    model, tokenizer = load(folder), load_tokenizer(folder)
    if args.fine_tune:
        tokens = tokenizer.encode(args.fine_tune.read_text("utf-8")).ids
        for step, loss in enumerate(fine_tune(model, tokens, args.steps, args.rate), 1):
            if step == 1 or step % 10 == 0:
                print(f"step {step}: loss {loss:.4f}", flush=True)
    if args.save:
        save(model, folder, args.save)
    prompt = tokenizer.encode(args.prompt).ids
    tokens = generate(model, prompt, args.tokens, args.temperature)
    if (end := tokenizer.token_to_id("<|endoftext|>")) in tokens:
        tokens = tokens[: tokens.index(end)]
    print(tokenizer.decode(prompt + tokens))


def main(argv=None):
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("prompt", help="the text to continue")
    parser.add_argument("--model", default="openai-community/gpt2", help="default: %(default)s")
    parser.add_argument("--tokens", type=int, default=40, help="how many to add at most (default: 40)")
    parser.add_argument("--temperature", type=float, default=0.0, help="default: 0, the likeliest tokens")
    parser.add_argument("--fine-tune", type=Path, metavar="FILE", help="first train on this UTF-8 text")
    parser.add_argument("--steps", type=int, default=100, help="of fine-tuning (default: 100)")
    parser.add_argument("--rate", type=float, default=5e-5, help="of learning (default: 5e-5)")
    parser.add_argument("--save", type=Path, metavar="DIR", help="write the model to this folder")
    parser.add_argument("--device", default="auto", help="such as cpu or cuda (default: the fastest)")
    parser.add_argument("--seed", type=int, default=0, help="for batches, dropout and sampling (default: 0)")
    args = parser.parse_args(argv)
    if args.temperature < 0:
        parser.error("the temperature must be at least 0")
    try:
        with aj.device(args.device, seed=args.seed):
            run(args)
    except ModuleNotFoundError as error:
        sys.exit(f"error: {error}; run `pip install huggingface_hub tokenizers`")
    except (OSError, ValueError, aj.DeviceError) as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
