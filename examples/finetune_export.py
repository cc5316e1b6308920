"""Write a fine-tuned model: merged for transformers, and as an adapter for PEFT."""

import json
import math
import shutil
from pathlib import Path

from finetune_model import LoraLlama
from finetune_weights import WeightReader
from pretrained import read_json

import backendops as bo

# A subdirectory, as transformers would apply an adapter that is beside the merged weights.
ADAPTER_DIRECTORY = "adapter"


def write_merged_weights(model: LoraLlama, path: Path) -> None:
    """Write the base's exact weights plus the adapters' updates, in float32.

    `bo.save_weights` needs all the tensors in memory, which is more than int8 training takes, so
    this writes the safetensors layout block by block.
    """
    reader = WeightReader(model.directory)
    entries, end = {}, 0
    for name, shape in reader.shapes.items():
        start, end = end, end + 4 * math.prod(shape)
        entries[name] = {"dtype": "F32", "shape": shape, "data_offsets": [start, end]}
    header = json.dumps({"__metadata__": {"format": "pt"}, **entries}).encode()
    header += b" " * (-len(header) % 8)
    with path.open("wb") as file:
        file.write(len(header).to_bytes(8, "little") + header)
        for name in reader.shapes:
            for rows, block in reader.read_blocks(name):
                if name in model.gammas:
                    block = model.gammas[name].numpy()[rows]
                elif (projection := name.removesuffix(".weight")) in model.projections:
                    up, down = model.get_adapter(projection)
                    block += up[rows] @ down
                file.write(block.astype("<f4", copy=False))


def export_merged_model(model: LoraLlama, output_directory: Path) -> None:
    """Write the weights, with the adapters merged into them, and the model's configs."""
    temporary_path = output_directory / "model.safetensors.partial"
    try:
        write_merged_weights(model, temporary_path)
        temporary_path.replace(output_directory / "model.safetensors")
    finally:
        temporary_path.unlink(missing_ok=True)
    dtypes = {"dtype": "float32", "torch_dtype": "float32"}  # bfloat16 would lose the update
    config = read_json(model.directory / "config.json") | dtypes
    (output_directory / "config.json").write_text(json.dumps(config, indent=2))
    if (path := model.directory / "generation_config.json").exists():
        shutil.copyfile(path, output_directory / path.name)


def export_adapter(model: LoraLlama, source: str, output_directory: Path) -> None:
    """Write PEFT's LoRA format. `source` is the base model's directory or name on the Hub."""
    tensors = dict(model.gammas)
    for name in model.projections:
        tensors[f"{name}.lora_B.weight"], tensors[f"{name}.lora_A.weight"] = model.get_adapter(name)
    config = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": str(Path(source).resolve()) if Path(source).is_dir() else source,
        "r": model.rank,
        "lora_alpha": model.rank,  # PEFT scales the update by lora_alpha / r
        "target_modules": sorted({name.rpartition(".")[2] for name in model.projections}),
        "modules_to_save": sorted({name.split(".")[-2] for name in model.gammas}),
        "inference_mode": True,
    }
    output_directory.mkdir(exist_ok=True)
    bo.save_weights(
        output_directory / "adapter_model.safetensors",
        {f"base_model.model.{name}": tensor for name, tensor in tensors.items()},
    )
    (output_directory / "adapter_config.json").write_text(json.dumps(config, indent=2))
