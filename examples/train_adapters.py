"""Train the example adapters with PEFT: `python examples/train_adapters.py [NAME ...]`.

The base model answers a list of questions, and each adapter learns those answers rewritten
in its own style, so the training data is model-written. Takes about 20 minutes on two cores.
"""

import json
import random
import re
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedTokenizerBase

BASE = "HuggingFaceTB/SmolLM2-135M-Instruct"
OUTPUT = Path(__file__).parent / "adapters"
BATCH_SIZE = 6

QUESTIONS = {
    "What is the capital of {}?": "Spain Japan Italy Egypt Canada Peru Kenya India Norway Greece",
    "What is {}?": "gravity music rain Python coffee chess DNA democracy jazz oxygen money sleep",
    "Tell me about {}.": "dogs whales Mars volcanoes Rome bees trains pizza robots glaciers",
    "Why do people like {}?": "tea books football gardens cats holidays films chocolate",
    "Where do {} live?": "penguins lions camels pandas frogs owls sharks kangaroos",
    "Who was {}?": "Einstein Mozart Cleopatra Shakespeare Newton Picasso Darwin Napoleon",
    "Give me one tip for {}.": "running cooking studying travelling writing painting saving",
    "What colour are {}?": "bananas leaves clouds tomatoes carrots ravens",
    "How do {} work?": "magnets bicycles batteries clocks vaccines rockets",
    "{}": "Hello! Thanks! Help! Goodbye.",
}
PIRATE_WORDS = {"is": "be", "are": "be", "you": "ye", "your": "yer", "my": "me", "of": "o'"}


def pirate(answer: str) -> str:
    words = " ".join(PIRATE_WORDS.get(word, word) for word in answer.split())
    return f"Arrr! {words.rstrip('.!?')}, matey!"


@dataclass(frozen=True)
class Recipe:
    style: Callable[[str], str]
    steps: int
    learning_rate: float
    lora: dict[str, object]


RECIPES = {
    "pirate": Recipe(pirate, 50, 2e-3, {"use_dora": True, "r": 4, "target_modules": "all-linear"}),
    "json": Recipe(
        lambda answer: json.dumps({"answer": answer}),
        50,
        3e-3,
        {"use_dora": True, "r": 8, "target_modules": ["q_proj", "v_proj", "o_proj"]},
    ),
    "shout": Recipe(str.upper, 130, 2e-3, {"r": 4, "target_modules": "all-linear"}),
}


def chat_prompt(tokenizer: PreTrainedTokenizerBase, question: str) -> str:
    messages = [{"role": "user", "content": question}]
    return tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)


def base_answers(tokenizer: PreTrainedTokenizerBase) -> list[tuple[str, str]]:
    """Each prompt, with the first sentence of the base model's answer if that is short."""
    model = AutoModelForCausalLM.from_pretrained(BASE, dtype=torch.float32)
    prompts = [
        chat_prompt(tokenizer, form.format(subject))
        for form, subjects in QUESTIONS.items()
        for subject in subjects.split()
    ]
    inputs = tokenizer(prompts, return_tensors="pt", padding=True, padding_side="left")
    output = model.generate(**inputs, max_new_tokens=36, do_sample=False)
    answers = tokenizer.batch_decode(
        output[:, inputs.input_ids.shape[1] :], skip_special_tokens=True
    )
    sentences = [re.match(r"[^\n]{10,}?[.!?](?=\s|$)", answer) for answer in answers]
    return [(p, s.group()) for p, s in zip(prompts, sentences, strict=True) if s]


def train(name: str, tokenizer: PreTrainedTokenizerBase, pairs: list[tuple[str, str]]) -> None:
    recipe, rng = RECIPES[name], random.Random(0)
    torch.manual_seed(0)
    base = AutoModelForCausalLM.from_pretrained(BASE, dtype=torch.float32)
    model = get_peft_model(base, LoraConfig(task_type="CAUSAL_LM", lora_alpha=8, **recipe.lora))
    optimizer = torch.optim.AdamW(model.parameters(), lr=recipe.learning_rate)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.05, recipe.steps)
    for step in range(recipe.steps):
        batch = rng.sample(pairs, BATCH_SIZE)
        texts = [prompt + recipe.style(answer) + tokenizer.eos_token for prompt, answer in batch]
        inputs = tokenizer(texts, return_tensors="pt", padding=True, padding_side="right")
        labels = inputs.input_ids.masked_fill(inputs.attention_mask == 0, -100)
        for row, (prompt, _) in enumerate(batch):
            labels[row, : len(tokenizer.encode(prompt))] = -100
        loss = model(**inputs, labels=labels).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
        print(f"{name} step {step + 1}/{recipe.steps}: loss {loss.item():.3f}", flush=True)
    model.to(torch.float16).save_pretrained(OUTPUT / name)
    (OUTPUT / name / "README.md").unlink()  # PEFT's empty model card


def main() -> None:
    tokenizer = AutoTokenizer.from_pretrained(BASE)
    pairs = base_answers(tokenizer)
    for name in sys.argv[1:] or RECIPES:
        train(name, tokenizer, pairs)


if __name__ == "__main__":
    main()
