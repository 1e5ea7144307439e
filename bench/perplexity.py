"""What each precision costs, on natural text: `python -m bench.perplexity [MODEL] [--text FILE]`.

The default text is the prose of Python's language reference, which every Python carries. The reference model is the
plain torch twin in float32.
"""

import argparse
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import torch
from tokenizers import Tokenizer

from bench.kernels import SMALL, model_folder, paged_batch
from bench.peers import llama_server
from tailrace.engine.kernels import Backend, select_backend
from tailrace.engine.kernels.select import QUANTIZATIONS
from tailrace.engine.models import SingleRank, load_model

WINDOW = 512
SETTINGS: dict[str, dict[str, Any]] = {
    "bfloat16": {},
    **{name: {"quantization": name} for name in QUANTIZATIONS},
    "fp8 cache": {"kv_cache_dtype": "fp8"},
}


def python_reference() -> str:
    paragraphs = (paragraph for topic in topics.values() for paragraph in topic.split("\n\n"))
    prose = [" ".join(text.split()) for text in paragraphs if len(text) > 200 and not text.startswith(" ")]
    return "\n\n".join(dict.fromkeys(prose))


def logprobs(folder: Path, backend: Backend, windows: torch.Tensor) -> torch.Tensor:
    """Of the tokens in each window's second half, as llama.cpp scores them."""
    model = load_model(folder, backend, SingleRank(), max_model_len=WINDOW)
    batch = paged_batch(1, WINDOW, WINDOW)
    caches = model.new_caches(batch.block_tables[0].numel())
    scores = []
    for token_ids in windows:
        logits = model.logits(model.forward(model.embed(token_ids), batch, caches)[WINDOW // 2 : -1])
        scores.append(backend.log_softmax(logits).gather(1, token_ids[WINDOW // 2 + 1 :, None]))
    return torch.cat(scores).double()


@torch.inference_mode()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default=SMALL)
    parser.add_argument("--text", type=Path)
    parser.add_argument("--windows", type=int, default=16, help=f"of {WINDOW} tokens, at most")
    parser.add_argument("--llama-cpp", nargs="+", default=[], metavar="WEIGHTS", help="its own too, such as q4_0")
    options = parser.parse_args()

    folder = model_folder(options.model)
    text = options.text.read_text() if options.text else python_reference()
    token_ids = Tokenizer.from_file(str(folder / "tokenizer.json")).encode(text).ids
    if len(token_ids) < WINDOW:
        parser.error(f"the text has {len(token_ids)} tokens; it needs {WINDOW}")
    windows = torch.tensor(token_ids).unfold(0, WINDOW, WINDOW)[: options.windows]

    reference = logprobs(folder, select_backend("plain", dtype="float32"), windows)
    exact = float((-reference.mean()).exp())
    print(f"{len(reference)} tokens\n{'float32':18}perplexity {exact:.3f}")
    for name, settings in SETTINGS.items():
        scores = logprobs(folder, select_backend("cpu", **settings), windows)
        loss = reference - scores
        print(
            f"{name:18}perplexity {(-scores.mean()).exp():.3f}",
            f"({loss.mean().expm1():+.2%} ± {loss.std() / len(loss) ** 0.5:.2%}),",
            f"mean logprob error {loss.abs().mean():.4f}",
            flush=True,
        )
    for weights in options.llama_cpp:
        found = llama_server.perplexity(options.model, weights, text, WINDOW, len(windows))
        megabytes = llama_server.gguf(options.model, weights).stat().st_size / 1e6
        print(f"{'llama.cpp ' + weights:18}perplexity {found:.3f} ({found / exact - 1:+.2%}), {megabytes:,.0f} MB")


if __name__ == "__main__":
    main()
