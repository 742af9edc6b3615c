"""A pretrained language model with LoRA, fine-tuned privately on text that is grouped by author.

The texts are the subjects of a git repository's commits, and each author's address is a user:

    git clone https://github.com/ohmyzsh/ohmyzsh
    python benchmarks/text.py ohmyzsh

A tenth of the authors are held out. Their perplexity is computed here by transformers' own loss,
for the base model and for the release as peft loads it. It needs the extra `text`, and downloads
the model from Hugging Face.
"""

import argparse
import math
import subprocess
import time
import zlib
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import pandas as pd
import peft
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import fedbound

MODEL = "EleutherAI/pythia-14m"
MOST_TEXTS, MOST_TOKENS = 4, 24  # of an author, and of a text
SETTINGS = {
    "target_epsilon": 8,
    "rounds": 40,
    "cohort_size": 200,
    "local_steps": 1,
    "local_lr": 1.0,
    "clip_norm": 0.5,
    "server_momentum": 0.5,
    "measure_every": 0,
}


def commits(repository: Path) -> pd.DataFrame:
    """Return the subjects of each author's latest commits, and whether the author is held out."""
    command = ["git", "-C", repository, "log", "--no-merges", "--format=%aE%x09%s"]
    log = subprocess.run(command, capture_output=True, check=True).stdout.decode(errors="replace")
    rows = [line.split("\t", 1) for line in log.split("\n") if line]
    frame = pd.DataFrame(rows, columns=["author", "text"])
    frame["author"] = frame["author"].str.lower()
    frame = frame[frame["author"] != ""].groupby("author").head(MOST_TEXTS)
    return frame.assign(held=[zlib.crc32(name.encode()) % 10 == 0 for name in frame["author"]])


def base() -> Any:
    return AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)


@torch.no_grad()
def perplexity(model: Any, texts: list[list[int]]) -> float:
    rows = [torch.tensor([ids]) for ids in texts]
    total = sum(model(ids, labels=ids).loss.item() * (ids.numel() - 1) for ids in rows)
    return math.exp(total / sum(ids.numel() - 1 for ids in rows))


def main(repository: Path) -> None:
    tokenizer, frame = AutoTokenizer.from_pretrained(MODEL), commits(repository)

    def tokens(rows: pd.DataFrame) -> Any:
        marked = [tokenizer.bos_token + text for text in rows["text"]]
        return tokenizer(marked, truncation=True, max_length=MOST_TOKENS)

    used, held = frame[~frame["held"]], frame[frame["held"]]
    for name, rows in ("Training", used), ("Held out", held):
        print(f"{name}: {rows['author'].nunique():,} authors, {len(rows):,} texts")
    tested = tokens(held)["input_ids"]
    data = {**tokens(used), "client": used["author"].tolist(), "input_ids_test": tested}
    torch.manual_seed(0)  # for the adapter's start; the noise is secret
    module = peft.get_peft_model(base(), peft.LoraConfig(r=4, task_type="CAUSAL_LM"))
    with TemporaryDirectory() as folder:
        started = time.perf_counter()
        trained = fedbound.train(data, module, out=Path(folder, "run"), **SETTINGS)
        seconds = time.perf_counter() - started
        release = fedbound.release(Path(folder, "run"), Path(folder, "release"))
        size = sum(path.stat().st_size for path in release.iterdir())
        loaded = peft.PeftModel.from_pretrained(base(), release)
    with torch.no_grad():
        longer = torch.tensor([[token for ids in tested[:20] for token in ids]])
        difference = (loaded(longer).logits - trained.model(longer).logits).abs().max()
    print(f"ε = {trained.privacy.epsilon:.3f} at δ = {trained.privacy.delta:g}, in {seconds:.0f} s")
    print(
        f"{module.get_nb_trainable_parameters()[0]:,} trained numbers, released in {size:,} bytes"
    )
    print(f"Perplexity before: {perplexity(base(), tested):.1f}")
    print(f"Perplexity after, as peft loads it: {perplexity(loaded, tested):.1f}")
    print(f"Perplexity after, as fedbound reports it: {trained.scores['test_perplexity']:.1f}")
    print(f"Perplexity of the best constant: {trained.baseline['test_perplexity']:.1f}")
    print(f"Largest difference from peft's logits, on {longer.numel()} tokens: {difference:g}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("repository", type=Path, help="a clone with its whole history")
    main(parser.parse_args().repository)
