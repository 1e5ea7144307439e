"""What each precision costs, on natural text: `python -m bench.perplexity [MODEL] [--text FILE]`.

The default text is the prose of Python's language reference, which every Python carries. The reference model is the
plain torch twin in float32.
"""

import argparse
from pathlib import Path
from pydoc_data.topics import topics

import torch
from tokenizers import Tokenizer

from bench.kernels import SMALL, model_folder, paged_batch
from tailrace.engine.kernels import Backend, select_backend
from tailrace.engine.models import SingleRank, load_model

WINDOW = 512


def python_reference() -> str:
    paragraphs = (paragraph for topic in topics.values() for paragraph in topic.split("\n\n"))
    prose = [" ".join(text.split()) for text in paragraphs if len(text) > 200 and not text.startswith(" ")]
    return "\n\n".join(dict.fromkeys(prose))


def logprobs(folder: Path, backend: Backend, windows: torch.Tensor) -> torch.Tensor:
    """Of every token but each window's first."""
    model = load_model(folder, backend, SingleRank(), max_model_len=WINDOW)
    batch = paged_batch(1, WINDOW, WINDOW)
    caches = model.new_caches(batch.block_tables[0].numel())
    scores = []
    for token_ids in windows:
        logits = model.logits(model.forward(model.embed(token_ids), batch, caches)[:-1])
        scores.append(backend.log_softmax(logits).gather(1, token_ids[1:, None]))
    return torch.cat(scores).double()


@torch.inference_mode()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default=SMALL)
    parser.add_argument("--text", type=Path)
    parser.add_argument("--windows", type=int, default=16, help=f"of {WINDOW} tokens, at most")
    options = parser.parse_args()

    folder = model_folder(options.model)
    text = options.text.read_text() if options.text else python_reference()
    token_ids = Tokenizer.from_file(str(folder / "tokenizer.json")).encode(text).ids
    if len(token_ids) < WINDOW:
        parser.error(f"the text has {len(token_ids)} tokens; it needs {WINDOW}")
    windows = torch.tensor(token_ids).unfold(0, WINDOW, WINDOW)[: options.windows]

    reference = logprobs(folder, select_backend("plain", dtype="float32"), windows)
    print(f"{len(reference)} tokens\n{'float32':10}perplexity {(-reference.mean()).exp():.3f}")
    for quantization in (None, "int8"):
        scores = logprobs(folder, select_backend("cpu", quantization=quantization), windows)
        loss = reference - scores
        print(
            f"{quantization or 'bfloat16':10}perplexity {(-scores.mean()).exp():.3f}",
            f"({loss.mean().expm1():+.2%} ± {loss.std() / len(loss) ** 0.5:.2%}),",
            f"mean logprob error {loss.abs().mean():.4f}",
        )


if __name__ == "__main__":
    main()
