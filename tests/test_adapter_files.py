"""Adapter folders as users bring them. Each must match PEFT, or be refused with the cause."""

import json
import pickle
import re
import shutil

import pytest
import torch
from safetensors.torch import load_file

from dora_adapters import parsing
from dora_adapters.errors import AdapterError
from dora_adapters.files import read_folder
from doraserve.engine import BlockingEngine, Options, Request
from doraserve.errors import InvalidAdapterError, InvalidRequestError, OverLimitError
from tests import models, oracle
from tests.models import BOS, VOCAB
from tests.oracle import assert_serves, edit_config, edit_tensors, load_peft, save_adapter

WEIGHTS = "adapter_model.safetensors"
TABLES = ["embed_tokens", "lm_head"]
BASES = {
    "tied": ("llama", {"attention_bias": True, "mlp_bias": True}),
    "untied": ("qwen2", {}),
    "gpt2": ("gpt2", {}),
}


@pytest.fixture(scope="module")
def served(base_of, tmp_path_factory):
    """Each base and its engine, with a plain DoRA beside which the others run."""
    engines = {}

    def served(kind="tied"):
        family, config = BASES[kind]
        base = base_of(family, **config)
        if kind not in engines:
            root, folder = tmp_path_factory.getbasetemp(), tmp_path_factory.mktemp(kind)
            options = {"store_dir": folder / "store", "source_root": [root], "max_batch_tokens": 32}
            engine = BlockingEngine(Options(str(base), dtype="float32", device="cpu", **options))
            engine.load("other", save_adapter(base, folder / "other", use_dora=True, seed=9))
            engines[kind] = (
                engine,
                {None: load_peft(base), "other": load_peft(base, folder / "other")},
            )
        return base, *engines[kind]

    yield served
    for engine, _ in engines.values():
        engine.close()


def assert_matches_peft(served, kind, folder, expected, vocab_size=None):
    """In a mixed batch, unmerged and then merged."""
    _, engine, others = served(kind)
    entry = engine.load("it", folder)
    size = vocab_size or VOCAB
    requests = oracle.requests_for([*others, "it"])
    requests.append(Request([1, 7, 3, size - 1, size - 2], adapter="it", max_tokens=3))
    try:
        for mode in ("unmerged", "merged"):
            completions = assert_serves(engine, others | {"it": expected}, requests)
            assert completions[-1].mode == mode
            assert all(max(c.token_ids) < VOCAB for c in completions if c.adapter != "it")
            engine.merge("it")
    finally:
        engine.unload("it")
    return entry


DORA = {"use_dora": True}
PATTERNS = {
    "rank_pattern": {"q_proj": 2, r"layers\.1\..*up_proj": 17, "^model.layers.0.mlp.down_proj": 1},
    "alpha_pattern": {"v_proj": 0.37, r"layers\.0\..*": -3, "proj": 100},
}
ANY_BASE = {
    "dora": DORA,
    "lora": {},
    "rank 1": DORA | {"r": 1},
    "rank 33": DORA | {"r": 33},
    "rank 512": DORA | {"r": 512, "lora_alpha": 64},
    "default targets": DORA | {"target_modules": None},
    "all biases": DORA | {"bias": "all"},
    "adapted biases": DORA | {"bias": "lora_only"},
    "lora_bias": {"lora_bias": True},
    "lora_bias and all biases": {"lora_bias": True, "bias": "all", "lora_alpha": 3},
}
LLAMA_LIKE = {
    "only k": DORA | {"target_modules": ["k_proj"]},
    "regex": DORA | {"target_modules": r".*\.1\..*(v|gate)_proj"},
    "one layer": DORA | {"layers_to_transform": [0]},
    "excluded": DORA | {"exclude_modules": ["q_proj", "down_proj"]},
    "patterns": DORA | PATTERNS,
    "rslora patterns": DORA | PATTERNS | {"use_rslora": True},
    "gaussian": DORA | {"init_lora_weights": "gaussian"},
    "random init": {"init_lora_weights": False},
    "orthogonal": {"init_lora_weights": "orthogonal"},
    "mica": {"init_lora_weights": "mica"},
    "nora": {"init_lora_weights": "nora"},
    "embedding": DORA | {"target_modules": ["embed_tokens"]},
    "embedding lora": {"target_modules": ["embed_tokens", "q_proj"]},
    "head": DORA | {"target_modules": ["lm_head"]},
    "both tables": DORA | {"target_modules": [*TABLES, "v_proj"]},
    "tying": DORA | {"target_modules": ["embed_tokens"], "ensure_weight_tying": True},
    "saved embedding": DORA | {"modules_to_save": ["embed_tokens"]},
    "saved head": DORA | {"modules_to_save": ["lm_head"]},
    "saved tables": DORA | {"modules_to_save": TABLES},
    "saved and tying": {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True},
    "saved norms": DORA | {"modules_to_save": ["norm", "input_layernorm"]},
    "saved linears": DORA | {"target_modules": ["q_proj"], "modules_to_save": ["k_proj", "mlp"]},
    "saved head, adapted embedding": DORA
    | {"target_modules": ["embed_tokens"], "modules_to_save": ["lm_head"]},
    "token rows": DORA | {"trainable_token_indices": [7, 3, 150]},
    "token rows by table": {"trainable_token_indices": {"embed_tokens": [7, 3], "lm_head": [5]}},
    "added token rows": {"vocab_size": VOCAB + 25, "trainable_token_indices": [VOCAB + 24, 3]},
    "added tokens": DORA | {"vocab_size": VOCAB + 25},
    "added and saved": DORA | {"vocab_size": VOCAB + 25, "modules_to_save": TABLES},
    "added, embedding saved": {"vocab_size": VOCAB + 25, "modules_to_save": ["embed_tokens"]},
    "added and adapted": DORA | {"vocab_size": VOCAB + 25, "target_modules": TABLES},
    "smaller vocabulary": DORA | {"vocab_size": VOCAB - 20},
}
GPT2 = {
    "square layers": DORA | {"target_modules": ["attn.c_proj"], "fan_in_fan_out": False},
    "tables": DORA | {"target_modules": ["wte", "wpe", "lm_head"]},
    "saved": DORA | {"target_modules": ["c_attn"], "modules_to_save": ["ln_f", "c_proj", "wpe"]},
}
CASES = [
    pytest.param(kind, config, id=f"{kind}-{name}")
    for kinds, cases in ((BASES, ANY_BASE), (["tied", "untied"], LLAMA_LIKE), (["gpt2"], GPT2))
    for kind in kinds
    for name, config in cases.items()
]


@pytest.mark.parametrize(("kind", "config"), CASES)
def test_options_match_peft(kind, config, served, tmp_path):
    base, size = served(kind)[0], config.get("vocab_size")
    save_adapter(base, tmp_path, **config)
    assert_matches_peft(served, kind, tmp_path, load_peft(base, tmp_path, vocab_size=size), size)


def renamed(pattern, replacement):
    return lambda folder: edit_tensors(
        folder, lambda tensors: {re.sub(pattern, replacement, k): v for k, v in tensors.items()}
    )


def changed(part, change):
    return lambda folder: edit_tensors(
        folder, lambda tensors: {k: change(v) if part in k else v for k, v in tensors.items()}
    )


def without(part):
    return lambda folder: edit_tensors(
        folder, lambda tensors: {k: v for k, v in tensors.items() if not re.search(part, k)}
    )


def adding(key, tensor):
    return lambda folder: edit_tensors(folder, lambda tensors: tensors | {key: tensor})


def configured(**changes):
    return lambda folder: edit_config(folder, **changes)


def written(name, content):
    return lambda folder: (folder / name).write_bytes(content)


def as_pickle(folder):
    torch.save(load_file(folder / WEIGHTS), folder / "adapter_model.bin")
    (folder / WEIGHTS).unlink()


def as_trainer_output(folder):
    for name in ("optimizer.pt", "training_args.bin", "checkpoint-10/adapter_model.safetensors"):
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_bytes(b"not to be opened")


def as_on_windows(folder):
    path = folder / "adapter_config.json"
    path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n"))


def as_from_old_peft(folder):
    config = {"peft_type": "LORA", "use_dora": True, "merge_weights": False, "enable_lora": None}
    (folder / "adapter_config.json").write_text(json.dumps(config))


def as_in_a_kubernetes_volume(folder):
    files = list(folder.iterdir())
    (folder / "..2027_01_01").mkdir()
    (folder / "..data").symlink_to("..2027_01_01")
    for path in files:
        path.rename(folder / "..2027_01_01" / path.name)
        path.symlink_to(f"..data/{path.name}")


def as_the_authors_release(folder):
    changed("magnitude", lambda m: m[:, None])(folder)
    renamed("lora_magnitude_vector", "weight_m_wdecomp.weight")(folder)
    without("k_proj.lora_")(folder)
    own = {"dora_simple": True, "Wdecompose_target_modules": ["k_proj"], "merge_weights": False}
    edit_config(folder, remove=["use_dora"], peft_type="DORA", **own)


SPELLINGS = {
    "compiled": renamed("^", "_orig_mod."),
    "compiled inside": renamed(r"^base_model\.model\.", r"\g<0>_orig_mod."),
    "wrapped": renamed(r"layers\.\d\.", r"\g<0>_fsdp_wrapped_module._checkpoint_wrapped_module."),
    "named": renamed(r"(lora_[AB]|lora_magnitude_vector)", r"\1.default"),
    "named otherwise": renamed(r"(lora_[AB]|lora_magnitude_vector)", r"\1.mine"),
    "magnitude weight": renamed("vector$", "vector.weight"),
    "named magnitude weight": renamed("vector$", "vector.default.weight"),
    "no prefix": renamed(r"^base_model\.model\.", ""),
    "column magnitudes": changed("magnitude", lambda m: m[:, None]),
    "row magnitudes": changed("magnitude", lambda m: m[None]),
    "pickle": as_pickle,
    "trainer output": as_trainer_output,
    "BOM and CRLF": as_on_windows,
    "old config": as_from_old_peft,
    "new config": configured(later=None, newer=False, newest={}, qalora_group_size=32),
    "eva": configured(init_lora_weights="eva", eva_config={"rho": 2.0}),
    "wrong fan_in_fan_out": configured(fan_in_fan_out=True),
    "no base name": configured(base_model_name_or_path=None),
    "links": as_in_a_kubernetes_volume,
    "the authors' release": as_the_authors_release,
}


@pytest.mark.parametrize("respell", SPELLINGS.values(), ids=SPELLINGS)
def test_other_spellings_give_the_same_answer(respell, served, tmp_path):
    base = served()[0]
    save_adapter(base, tmp_path, use_dora=True)
    changed("k_proj.lora_B", torch.zeros_like)(tmp_path)
    expected = load_peft(base, tmp_path)
    respell(tmp_path)
    assert assert_matches_peft(served, "tied", tmp_path, expected).warnings == []


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_files(dtype, served, tmp_path):
    base = served()[0]
    changed("", lambda tensor: tensor.to(dtype))(save_adapter(base, tmp_path, use_dora=True))
    assert_matches_peft(served, "tied", tmp_path, load_peft(base, tmp_path))


@pytest.mark.parametrize("kind", ["tied", "untied"])
def test_a_saved_base_layer_is_kept_only_if_it_differs(kind, served, tmp_path):
    base = served(kind)[0]
    save_adapter(base, tmp_path, use_dora=True, r=1, target_modules=["embed_tokens"])
    table_bytes = VOCAB * 48 * 4
    assert (
        assert_matches_peft(served, kind, tmp_path, load_peft(base, tmp_path)).bytes < table_bytes
    )
    changed("base_layer", lambda table: table + 0.1 * torch.randn_like(table))(tmp_path)
    assert (
        assert_matches_peft(served, kind, tmp_path, load_peft(base, tmp_path)).bytes > table_bytes
    )


def test_an_update_that_nearly_erases_a_row(served, tmp_path):
    base = served()[0]
    save_adapter(base, tmp_path, use_dora=True, r=1, lora_alpha=1, target_modules=["o_proj"])
    row = load_file(base / "model.safetensors")["model.layers.0.self_attn.o_proj.weight"][:1]
    changed("0.self_attn.o_proj.lora_A", lambda a: row + 0.01 * a)(tmp_path)
    changed("0.self_attn.o_proj.lora_B", lambda b: b.index_fill(0, torch.tensor([0]), -1))(tmp_path)
    assert_matches_peft(served, "tied", tmp_path, load_peft(base, tmp_path))


def test_another_base_name_is_a_warning(served, tmp_path):
    base, engine, _ = served()
    edit_config(save_adapter(base, tmp_path), base_model_name_or_path="/gone/other-model")
    assert "/gone/other-model" in engine.load("renamed", tmp_path).warnings[0]


def test_own_tokenizer_template_and_generation_config(served, tmp_path):
    base, engine, _ = served()
    tokenizer = models.tiny_tokenizer()
    tokenizer.add_special_tokens({"eos_token": "<done>", "extra_special_tokens": ["<ask>"]})
    tokenizer.chat_template = "{{ bos_token }}<ask>{{ messages[0].content }}{{ eos_token }}"
    tokenizer.backend_tokenizer.enable_truncation(3)
    save_adapter(base, tmp_path, vocab_size=len(tokenizer), modules_to_save=TABLES)
    tokenizer.save_pretrained(tmp_path)
    settings = {"do_sample": True, "top_k": 2, "eos_token_id": [77]}
    (tmp_path / "generation_config.json").write_text(json.dumps(settings))
    engine.load("own", tmp_path)

    def ask(adapter="own", **settings):
        messages = [{"role": "user", "content": "hello"}]
        request = Request(messages=messages, adapter=adapter, prompt_logprobs=True, **settings)
        return engine.generate([request], False)[0]

    ask_id, done_id = tokenizer.convert_tokens_to_ids(["<ask>", "<done>"])
    prompt = [BOS, ask_id, *tokenizer.encode("hello")[1:], done_id]
    sampled = ask(max_tokens=40, ignore_eos=True, top_logprobs=2)
    assert [token.id for token in sampled.scored_prompt] == prompt[1:]
    assert {[t for t, _ in token.top].index(token.id) for token in sampled.tokens} == {0, 1}
    expected = load_peft(base, tmp_path, vocab_size=len(tokenizer))
    oracle.assert_matches(expected, prompt, sampled.token_ids, sampled.logprobs)
    for eos in (done_id, 77):
        stopped = ask(logit_bias={eos: 100})
        assert (stopped.token_ids, stopped.text, stopped.finish_reason) == ([eos], "", "stop")
    assert ask_id not in [token.id for token in ask(None, max_tokens=1).scored_prompt]
    with pytest.raises(InvalidRequestError, match=f"token id {ask_id}"):
        engine.generate([Request([ask_id])], False)


def test_a_template_in_tokenizer_config_alone(served, tmp_path):
    base, engine, _ = served()
    config = json.loads((base / "tokenizer_config.json").read_text()) | {"chat_template": "the"}
    (save_adapter(base, tmp_path) / "tokenizer_config.json").write_text(json.dumps(config))
    engine.load("terse", tmp_path)
    request = Request(messages=[{"role": "user", "content": "hi"}], adapter="terse", max_tokens=1)
    assert engine.generate([request], False)[0].usage.prompt_tokens == 1


class Payload:
    def __reduce__(self):
        return print, ("a pickle was run",)


def pickled(save):
    def spoil(folder):
        (folder / WEIGHTS).unlink()
        with (folder / "adapter_model.bin").open("wb") as file:
            save(file)

    return spoil


def as_full_model(folder):
    (folder / "adapter_config.json").rename(folder / "config.json")


def truncated(folder):
    (folder / WEIGHTS).write_bytes((folder / WEIGHTS).read_bytes()[:-100])


def with_zero_norm(folder):
    key = "base_model.model.model.layers.0.self_attn.q_proj"
    adding(f"{key}.base_layer.weight", torch.zeros(48, 48))(folder)
    changed("lora_B", torch.zeros_like)(folder)


LAYER = "base_model.model.model.layers.0"
HUGE = {"x.lora_A.weight": torch.zeros(1).expand(10**6, 10**6)}
REFUSALS = {
    "no flag": (configured(remove=["use_dora"]), 'use_dora": true.*add it'),
    "no magnitudes": (without("magnitude"), "sets use_dora.*no lora_magnitude_vector"),
    "one magnitude short": (without("1.mlp.up_proj.lora_mag"), "1.mlp.up_proj has no lora_mag"),
    **{
        init: (configured(init_lora_weights=init), f"{init}.*weight_conversion")
        for init in ("pissa", "pissa_niter_4", "olora", "corda", "loftq", "lora_ga")
    },
    "kasa": (configured(kasa_config={"beta": 1}), "kasa_config.*weight_conversion"),
    "alora": (configured(alora_invocation_tokens=[3]), "alora_invocation_tokens"),
    "replication": (configured(layer_replication=[[0, 1]]), "layer_replication"),
    "parameters": (configured(target_parameters=["experts.w"]), "target_parameters"),
    "unknown option": (configured(use_tomorrow=True), "use_tomorrow"),
    "other method": (configured(peft_type="IA3"), "peft_type is IA3"),
    "other task": (configured(task_type="SEQ_CLS"), "task_type is SEQ_CLS"),
    "LyCORIS": (renamed("lora_magnitude_vector", "dora_scale"), "LyCORIS"),
    "MLX folder": (written("adapters.safetensors", b""), "MLX"),
    "MLX keys": (renamed("lora_A.weight", "lora_a"), "MLX"),
    "wrong shape": (changed("q_proj.lora_A", lambda a: a[:, 1:]), r"q_proj.*\[8, 47\].*\[8, 48\]"),
    "wrong magnitude": (changed("magnitude", lambda m: m[1:]), "magnitude_vector has shape"),
    "wrong rank": (configured(r=4), r"\[8, \d+\].*\[4, \d+\]"),
    "rank as text": (configured(r="8"), "r must be a positive integer"),
    "unknown module": (renamed(r"layers\.1", "layers.7"), "layers.7.*no linear layer"),
    "left over": (
        adding("base_model.model.score.weight", torch.ones(2)),
        "score.weight fits nothing",
    ),
    "A without B": (without("0.mlp.up_proj.lora_B"), "up_proj.lora_A.weight has no lora_B"),
    "two adapters": (adding(f"{LAYER}.mlp.up_proj.lora_A.b.weight", torch.ones(8, 48)), "second"),
    "unsaved module": (configured(modules_to_save=["norm"]), "norm.weight, which was not saved"),
    "no tensors": (without(""), "no tensors"),
    "ZeRO-3": (changed("lora_A", lambda a: a.new_empty(0)), "ZeRO-3"),
    "NaN": (changed("lora_B", lambda b: b.index_fill(0, torch.tensor([2]), torch.nan)), "NaN"),
    "infinity": (changed("magnitude", lambda m: m * torch.inf), "infinity"),
    "integers": (changed("lora_B", lambda b: b.int()), "int32"),
    "zero norm": (with_zero_norm, "norm is zero"),
    "truncated": (truncated, "truncated"),
    "LFS": (written(WEIGHTS, b"version https://git-lfs.github.com/spec/v1\n"), "git lfs pull"),
    "full model": (as_full_model, "full model"),
    "no weights": (lambda folder: (folder / WEIGHTS).unlink(), "safetensors is missing"),
    "empty": (shutil.rmtree, "No such file"),
    "broken config": (written("adapter_config.json", b'{"secret'), "not JSON"),
    "deep config": (written("adapter_config.json", b"[" * 100_000), "not JSON"),
    "broken tokenizer": (written("tokenizer.json", b'{"secret": 1}'), "tokenizer cannot be loaded"),
    "bad defaults": (written("generation_config.json", b'{"top_p": 7}'), "top_p must be"),
    "code": (pickled(lambda file: pickle.dump(Payload(), file, 2)), "more than tensors"),
    "huge view": (pickled(lambda file: torch.save(HUGE, file)), "far more data"),
    "slow pattern": (
        configured(alpha_pattern={r"(.*)(.*)(.*)(.*)(.*)(.*)(.*)\3\4\5\6\7\8\9[!?]": 1}),
        "too costly",
    ),
    "large pattern": (configured(rank_pattern={"((a{999}){999}){999}": 1}), "too costly"),
    "broken pattern": (configured(rank_pattern={"(": 1}), "not a regular expression"),
}


@pytest.mark.parametrize(("spoil", "message"), REFUSALS.values(), ids=REFUSALS)
def test_refusals_name_the_cause_and_keep_the_old_version(spoil, message, served, tmp_path, capsys):
    base, engine, oracles = served()
    spoil(save_adapter(base, tmp_path / "bad", use_dora=True))
    with pytest.raises(InvalidAdapterError, match=message) as refusal:
        engine.load("other", tmp_path / "bad")
    assert "secret" not in str(refusal.value)
    assert "a pickle was run" not in capsys.readouterr().out
    assert_serves(engine, oracles, oracle.requests_for(["other"], lengths=[5]))


def test_limits_are_checked_before_anything_is_read(served, tmp_path):
    base, engine, _ = served()
    edit_config(save_adapter(base, tmp_path), r=1025)
    with pytest.raises(OverLimitError, match="1024"):
        engine.load("large", tmp_path)
    with (tmp_path / WEIGHTS).open("wb") as sparse:
        sparse.truncate(2**40)
    with pytest.raises(OverLimitError, match="8192 MiB"):
        engine.load("large", tmp_path)


def test_a_large_file_is_read_as_a_small_one_is(adapter_dir, monkeypatch):
    files = read_folder(adapter_dir / "dora")
    expected = parsing.read_tensors(files)
    monkeypatch.setattr(parsing, "BRIEF_COPY_BYTES", 0)
    torch.testing.assert_close(parsing.read_tensors(files), expected, atol=0, rtol=0)
    with pytest.raises(AdapterError, match="truncated"):
        parsing.read_tensors({name: content[:-1] for name, content in files.items()})
