"""The files that go with a merged model: its tokenizer, chat templates and generation config."""

import json
from pathlib import Path

from transformers import AutoTokenizer

from dora_adapters.files import CHAT_TEMPLATE, GENERATION_CONFIG, TOKENIZER
from dora_adapters.parsing import read_json, read_text
from doraserve.catalog.offline import Checked
from doraserve.model.tokenizer import VOCABULARIES

OTHER_TEMPLATES = "additional_chat_templates"
# A multimodal model has these.
PROCESSORS = ("processor_config.json", "preprocessor_config.json", "video_preprocessor_config.json")


def write_companions(checked: Checked, folder: Path) -> None:
    """Each is what a server would use: the adapter's own, or else the base model's."""
    _write_tokenizer(checked, folder)
    _write_generation_config(checked, folder)
    for name in PROCESSORS:
        if found := checked.base.file(name):
            (folder / name).write_bytes(found.read_bytes())


def _write_tokenizer(checked: Checked, folder: Path) -> None:
    files, base = checked.files, checked.base
    if not VOCABULARIES & files.keys():
        tokenizer = AutoTokenizer.from_pretrained(
            base.name, revision=base.revision, trust_remote_code=False
        )
        tokenizer.chat_template = None
        tokenizer.save_pretrained(folder)
    for name in files.keys() & TOKENIZER:
        content = files[name] if name == "tokenizer.model" else read_text(files, name).encode()
        (folder / name).write_bytes(content)
    # Only these two are ever served, and any other name would be a stranger's choice of path.
    places = {"default": CHAT_TEMPLATE, "tool_use": f"{OTHER_TEMPLATES}/tool_use.jinja"}
    for name, place in places.items():
        if template := checked.version.tokenizer.chat_templates.get(name):
            (folder / place).parent.mkdir(exist_ok=True)
            (folder / place).write_text(template, encoding="utf-8")


def _write_generation_config(checked: Checked, folder: Path) -> None:
    version, config = checked.version, dict(checked.base_generation_config)
    if GENERATION_CONFIG in checked.files:
        config = read_json(checked.files, GENERATION_CONFIG)
    # transformers stops only at these, where a server also stops at the tokenizer's.
    stops = sorted(t for t in {*version.defaults.eos, version.tokenizer.eos} if t is not None)
    if stops:
        config["eos_token_id"] = stops if len(stops) > 1 else stops[0]
    config.pop("_from_model_config", None)
    (folder / GENERATION_CONFIG).write_text(json.dumps(config, indent=2) + "\n")
