"""Trains a small GPT to write text one character at a time.

    python docs/examples/char_gpt.py [--text FILE] [--device cpu]

Without --text it learns from the language reference that ships with Python. On two cores of an AMD EPYC
(Zen 5) that takes about a minute, and the held-out loss falls from 4.6 to about 1.3 nats a character. The
sample then has real words and the reference's layout, but no sense.

The run is saved as it goes. The same command resumes it, bit for bit, and a larger --steps extends it.
"""

import argparse
import sys
import zlib
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
from tqdm import tqdm

import adjoin as aj
from adjoin import nn, optim
from adjoin.nn import functional as F

CONTEXT, WIDTH, HEADS, LAYERS = 64, 128, 4, 3
BATCH, STEPS, REPORT_EVERY = 16, 2000, 250
PEAK_RATE = 4e-3


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.attention_norm = nn.LayerNorm(WIDTH)
        self.qkv = nn.Linear(WIDTH, 3 * WIDTH)
        self.mix = nn.Linear(WIDTH, WIDTH)
        self.mlp = nn.Sequential(
            nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 4 * WIDTH), nn.GELU(), nn.Linear(4 * WIDTH, WIDTH)
        )

    def forward(self, x):
        qkv = self.qkv(self.attention_norm(x)).reshape(len(x), CONTEXT, 3, HEADS, -1)
        q, k, v = aj.unstack(qkv.permute(2, 0, 3, 1, 4))  # each is (batch, head, position, feature)
        attended = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.mix(attended.swapaxes(1, 2).reshape(x.shape))
        return x + self.mlp(x)


class GPT(nn.Module):
    """Takes (batch, CONTEXT) characters, and scores every character as the one after each."""

    def __init__(self, characters):
        super().__init__()
        self.character = nn.Embedding(characters, WIDTH)
        self.position = nn.Embedding(CONTEXT, WIDTH)
        self.blocks = nn.Sequential(*[Block() for _ in range(LAYERS)])
        self.head = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, characters))
        for table in self.character, self.position:
            nn.init.normal_(table.weight, std=0.1)

    def forward(self, ids):
        return self.head(self.blocks(self.character(ids) + self.position.weight))


def loss_at(model, ids, starts):
    """The mean loss of predicting the next character, in the stretches of `ids` that begin at `starts`."""
    stretches = ids[starts[:, None] + aj.arange(CONTEXT + 1)]
    return F.cross_entropy(model(stretches[:, :-1]), stretches[:, 1:], axis=-1)


def learning_rate(step):
    """Up quickly, then slowly down. It ignores --steps, so a longer run begins exactly like a shorter one."""
    return PEAK_RATE * np.interp(step, [0, 100, STEPS], [0, 1, 0.05])


@aj.compile
def advance(model, window):
    """Draws the character after `window`, and slides the window onto it. No shape changes: one trace."""
    with aj.no_grad():
        scores = model(window[None])[:, -1]
    return aj.concat([window[1:], aj.random.categorical(scores / 0.7)])


def sample(model, window, length):
    for _ in range(length):
        window = advance(model, window)
        yield window.tolist()[-1]


def read_text(path, encoding):
    if path is None:
        # The topics overlap. Without the repeats, held-out text is really unseen.
        return "\n\n".join(dict.fromkeys("\n\n".join(topics.values()).split("\n\n")))
    advice = "name its encoding with --encoding, such as utf-16 or cp1252"
    try:
        text = path.read_text(encoding)
    except UnicodeError as error:
        raise ValueError(f"{path}: {error}; {advice}") from None
    if "\0" in text:
        raise ValueError(f"{path} has NUL characters; if it is text, {advice}")
    if len(text) < (least := 10 * (CONTEXT + 1)):
        raise ValueError(f"{path} is too short: it has {len(text)} characters, and training needs {least}")
    return text


def read_checkpoint(path, identity):
    saved = aj.load(path)
    if not isinstance(saved, dict) or saved.get("identity") != identity:
        raise ValueError(
            f"{path} is not from a run with this text and seed; name another --checkpoint, or pass --restart"
        )
    return saved


def run(args, device):
    text = read_text(args.text, args.encoding)
    alphabet = sorted(set(text))
    numbers = {character: number for number, character in enumerate(alphabet)}
    ids = aj.asarray([numbers[character] for character in text])
    train, held_out = ids[: -(len(ids) // 10)], ids[-(len(ids) // 10) :]
    test_starts = aj.asarray(np.linspace(0, len(held_out) - CONTEXT - 1, 256, dtype=np.int64))

    model = GPT(len(alphabet))
    opt = optim.AdamW(model.parameters(), betas=(0.9, 0.99), weight_decay=0.1)
    print(f"{sum(p.size for p in model.parameters()):,} parameters, {len(text):,} characters, on {device}")

    done, identity = 0, {"text": zlib.crc32(text.encode()), "seed": args.seed}
    if args.checkpoint.exists() and not args.restart:
        saved = read_checkpoint(args.checkpoint, identity)
        model.load_state_dict(saved["model"])
        opt.load_state_dict(saved["opt"])
        device.set_rng_state(saved["rng"])
        done = saved["step"]
        print(f"resuming {args.checkpoint} at step {done} of {args.steps}; --restart starts over")

    @aj.compile  # the whole step is one program: drawing the batch, forward, backward and the update
    def train_step():
        loss = loss_at(model, train, aj.random.randint(0, len(train) - CONTEXT, (BATCH,)))
        opt.step(loss.backward(), max_norm=1.0)
        return loss

    @aj.compile
    def held_out_loss():
        with aj.no_grad():
            return loss_at(model, held_out, test_starts)

    def save_and_report(step):
        state = {"model": model.state_dict(), "opt": opt.state_dict(), "rng": device.rng_state()}
        aj.save(args.checkpoint, state | {"step": step, "identity": identity})
        tqdm.write(f"step {step:5}: held-out loss {held_out_loss():.4f}")

    save_and_report(done)
    steps = range(done + 1, args.steps + 1)
    with tqdm(steps, initial=done, total=args.steps, unit="step", leave=False, mininterval=0.5) as bar:
        for step in bar:
            opt.lr = learning_rate(step)
            loss = train_step()
            if step % 25 == 0:  # reading a number waits for the device, so not on every step
                bar.set_postfix(loss=f"{loss:.3f}", refresh=False)
            if step % REPORT_EVERY == 0 or step == args.steps:
                save_and_report(step)

    print(f"saved to {args.checkpoint}. A sample:\n")
    print("".join(alphabet[number] for number in sample(model, held_out[:CONTEXT], args.sample)))


def main(argv=None):
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--text", type=Path, metavar="FILE", help="the text to learn from")
    parser.add_argument("--encoding", default="utf-8-sig", help="of that file (default: UTF-8)")
    parser.add_argument("--device", default="auto", help="such as cpu or cuda (default: the fastest)")
    parser.add_argument(
        "--seed", type=int, default=0, help="for weights, batches and the sample (default: 0)"
    )
    parser.add_argument("--steps", type=int, default=STEPS, help=f"the step to stop after (default: {STEPS})")
    parser.add_argument("--sample", type=int, default=500, metavar="N", help="characters to write at the end")
    parser.add_argument(
        "--checkpoint", type=Path, metavar="FILE", help="default: the text's name.safetensors"
    )
    parser.add_argument("--restart", action="store_true", help="overwrite the checkpoint instead of resuming")
    args = parser.parse_args(argv)
    args.checkpoint = args.checkpoint or Path(f"{args.text.name if args.text else 'char_gpt'}.safetensors")
    sys.stdout.reconfigure(errors="replace")  # the terminal may lack some of the text's characters
    try:
        with aj.device(args.device, seed=args.seed) as device:
            run(args, device)
    except (OSError, ValueError, LookupError, aj.DeviceError) as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit("stopped; run it again to resume from the last step reported")


if __name__ == "__main__":
    main()
