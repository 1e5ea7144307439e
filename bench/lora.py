"""What LoRA adapters cost: `python -m bench.lora [MODEL]`.

A server without `--enable-lora` takes turns with one that has four random adapters of rank 16 on every projection. The
second gets the same requests, first for the base model and then spread over the adapters.
"""

import argparse
import json
import tempfile
from collections.abc import Sequence
from pathlib import Path

import torch
from safetensors.torch import save_file

from bench.load import SMALL
from bench.servers import tailrace
from bench.speculation import QUESTIONS
from bench.turns import chat, compare, header, run
from tailrace.engine.weights import Checkpoint
from tailrace.ipc.settings import Settings
from tailrace.launcher.model import resolve_model

NUM_ADAPTERS, RANK, MAX_TOKENS = 4, 16, 128


def write_adapter(folder: Path, checkpoint: Checkpoint) -> None:
    tensors = {}
    for module in (name.removesuffix(".weight") for name in checkpoint.names if name.endswith("_proj.weight")):
        outputs, inputs = checkpoint.view(f"{module}.weight").shape
        tensors[f"base_model.model.{module}.lora_A.weight"] = torch.randn(RANK, inputs) / 100
        tensors[f"base_model.model.{module}.lora_B.weight"] = torch.randn(outputs, RANK) / 100
    folder.mkdir()
    save_file(tensors, folder / "adapter_model.safetensors")
    (folder / "adapter_config.json").write_text(json.dumps({"peft_type": "LORA", "r": RANK, "lora_alpha": RANK}))


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description="Measure requests with LoRA adapters against the same without.")
    parser.add_argument("model", nargs="?", default=SMALL)
    parser.add_argument("--streams", type=int, default=16)
    parser.add_argument("--seconds", type=float, default=45, help="for each row")
    options, flags = parser.parse_known_args(arguments)
    checkpoint = Checkpoint(Path(resolve_model(Settings(model=options.model)).folder))
    names = [f"adapter-{number}" for number in range(NUM_ADAPTERS)]

    def bodies(models: list[str]) -> list[dict[str, object]]:
        picks = ((models[at % len(models)], QUESTIONS[at % len(QUESTIONS)]) for at in range(options.streams))
        return [chat(model, question, MAX_TOKENS, {"ignore_eos": True}) for model, question in picks]

    with tempfile.TemporaryDirectory() as folder:
        for name in names:
            write_adapter(Path(folder, name), checkpoint)
        shared, modules = [options.model, "--no-enable-prefix-caching", *flags], [f"{n}={folder}/{n}" for n in names]
        with tailrace(*shared) as plain, tailrace(*shared, "--enable-lora", "--lora-modules", *modules) as adapted:
            print(header("With --enable-lora, requests for"))
            run(plain, base := bodies([options.model]), options.streams)
            for label, asked in (("the base model", base), (f"{NUM_ADAPTERS} adapters", bodies(names))):
                run(adapted, asked, options.streams)
                cells = compare([(plain, base), (adapted, asked)], options.streams, options.seconds)
                print(f"| {label} | {cells} |", flush=True)


if __name__ == "__main__":
    main()
