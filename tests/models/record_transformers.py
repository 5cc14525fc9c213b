"""Records what transformers makes of `cases`, so that the tests need no PyTorch.

pip install torch peft pillow
python -m tests.models.record_transformers
"""

import json
import tempfile
from pathlib import Path

import numpy as np
import peft
import torch
import transformers
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoTokenizer,
)

from tests.models import cases
from tests.random_checkpoint import write_checkpoint


def load(source):
    sees = "text_config" in AutoConfig.from_pretrained(source).sub_configs
    kind = AutoModelForImageTextToText if sees else AutoModelForCausalLM
    return kind.from_pretrained(source, dtype=torch.float32, attn_implementation="eager")


def record_model(folder):
    """The logits, and the config as this version saves it."""
    model = load(folder)
    logits = model(torch.tensor([cases.TOKENS])).logits[0, cases.POSITIONS]
    return logits.numpy(), json.loads(model.config.to_json_string())


def record_adapter(name, folder, family, options):
    """Save an adapter with random weights, and return its logits."""
    torch.manual_seed(0)
    config = peft.LoraConfig(r=3, lora_alpha=5, **options)
    model = peft.get_peft_model(load(write_checkpoint(folder, family)), config).eval()
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter += 0.1 * torch.randn_like(parameter)
    target = cases.RECORDED / "adapters" / name
    model.save_pretrained(target, save_embedding_layers=False)
    (target / "README.md").unlink()
    cases.edit_json(target / "adapter_config.json", base_model_name_or_path="../base")
    return model(torch.tensor([cases.TOKENS])).logits[0, cases.POSITIONS].numpy()


def record_text(folder):
    tokenizer = AutoTokenizer.from_pretrained(folder)
    prompts = [tokenizer.encode(prompt) for prompt in cases.PROMPTS]
    stop = load(folder).generation_config.eos_token_id
    return {
        "prompts": prompts,
        "decoded": [tokenizer.decode(ids, skip_special_tokens=True) for ids in prompts],
        "chat": tokenizer.apply_chat_template(cases.CHAT, add_generation_prompt=True)["input_ids"],
        "stop_ids": stop if isinstance(stop, list) else [stop],
        "eos_token_id": tokenizer.eos_token_id,
    }


def record_chat(folder, messages, tools=None, variables=(), continues=False):
    ending = {"add_generation_prompt": not continues, "continue_final_message": continues}
    tokenizer = AutoTokenizer.from_pretrained(folder)
    return tokenizer.apply_chat_template(messages, tools, **ending, **dict(variables))["input_ids"]


def record_real():
    tokenizer = AutoTokenizer.from_pretrained(cases.REAL_MODEL)
    chat = tokenizer.apply_chat_template(cases.REAL_QUESTION, add_generation_prompt=True)
    logits = load(cases.REAL_MODEL)(torch.tensor([chat["input_ids"]])).logits
    return np.array(chat["input_ids"]), logits[0, -1, cases.REAL_WORDS].numpy()


def write_json(name, entries):
    lines = ",\n".join(f"{json.dumps(key)}: {json.dumps(it)}" for key, it in entries.items())
    (cases.RECORDED / name).write_text(f"{{\n{lines}\n}}\n")


@torch.no_grad()
def main():
    arrays, configs, texts = {}, {}, {"transformers_version": transformers.__version__}
    with tempfile.TemporaryDirectory() as scratch:
        for name, write in cases.MODELS.items():
            write(Path(scratch, name))
            arrays[name], configs[name] = record_model(Path(scratch, name))
        for name, options in cases.ADAPTERS.items():
            arrays[f"adapter-{name}"] = record_adapter(
                name, Path(scratch, f"base-{name}"), *options
            )
        for name, write in cases.TEXTS.items():
            write(Path(scratch, name))
            texts[name] = record_text(Path(scratch, name))
        folder = cases.write_for_chats(Path(scratch, "chats"))
        texts["chats"] = {name: record_chat(folder, **chat) for name, chat in cases.CHATS.items()}
    arrays["real-tokens"], arrays["real-logits"] = record_real()
    cases.RECORDED.mkdir(exist_ok=True)
    np.savez(cases.RECORDED / "logits.npz", **arrays)
    write_json("configs.json", configs)
    write_json("texts.json", texts)


if __name__ == "__main__":
    main()
