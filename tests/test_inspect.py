"""`doraserve inspect`, and the same analysis from a server."""

import json
import shutil

import pytest
import torch
from matplotlib.image import imread

from doraserve.errors import DoraserveError
from tests import oracle
from tests.commands import run, spawn

FIGURES = ("magnitude_change", "direction_change", "gain_min", "gain_max")
DORA = {"use_dora": True, "r": 4}


@pytest.fixture
def inspect(capsys):
    def inspect(*words):
        capsys.readouterr()
        run("inspect", *words, "--json")
        return json.loads(capsys.readouterr().out)

    return inspect


def dense_weights(base, adapter):
    """For each adapted module: W, W + sBA and W', as [out, in] in float64."""
    model = oracle.load_peft(base, adapter).double().requires_grad_(False)
    for path, module in model.base_model.model.named_modules():
        if hasattr(module, "lora_A"):
            weight = module.base_layer.weight
            direction = weight + module.get_delta_weight("default")
            if not isinstance(module.base_layer, torch.nn.Linear):
                weight, direction = weight.T, direction.T
            merged = direction
            if module.use_dora["default"]:
                magnitude = module.lora_magnitude_vector["default"].weight
                merged = direction * (magnitude / direction.norm(dim=1))[:, None]
            yield path, weight, direction, merged


def assert_equals_dense(report, base, adapter):
    expected = {}
    for path, weight, direction, merged in dense_weights(base, adapter):
        gain = (merged * direction).sum(1) / direction.square().sum(1)
        magnitude = (merged.norm(dim=1) - weight.norm(dim=1)).abs().mean()
        turn = (1 - torch.cosine_similarity(merged, weight)).mean()
        expected[path] = torch.stack([magnitude, turn, gain.min(), gain.max()])
    found = {m["path"]: torch.tensor([m[f] for f in FIGURES]).double() for m in report["modules"]}
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=0)
    correlation = torch.stack([*expected.values()]).T[:2].corrcoef()[0, 1]
    assert report["correlation"] == pytest.approx(float(correlation), abs=1e-4)


@pytest.mark.parametrize(
    ("family", "config"),
    [
        ("llama", DORA),
        ("llama", {"r": 3, "use_rslora": True, "rank_pattern": {"q_proj": 7}}),
        ("llama", {"strength": 1e-4}),  # Here a float32 cosine would round to 1.
        ("llama", DORA | {"strength": 1.0}),  # Here some magnitudes are negative.
        ("qwen2", DORA | {"target_modules": ["embed_tokens", "lm_head", "q_proj"]}),
        ("gpt2", DORA),
    ],
)
def test_the_analysis_equals_a_dense_float64_computation(
    inspect, base_of, tmp_path, family, config
):
    base = base_of(family)
    adapter = oracle.save_adapter(base, tmp_path, **config)
    assert_equals_dense(inspect(adapter), base, adapter)


@pytest.mark.parametrize("use_dora", [True, False])
def test_a_fresh_adapter_changes_nothing(inspect, base, tmp_path, use_dora):
    report = inspect(oracle.save_adapter(base, tmp_path, strength=0, use_dora=use_dora))
    assert {tuple(module[f] for f in FIGURES) for module in report["modules"]} == {(0, 0, 1, 1)}
    assert report["correlation"] is None
    assert report["bfloat16_merge"] is None


def test_it_says_what_a_bfloat16_merge_would_lose(inspect, base, tmp_path):
    rounded = shutil.copytree(base, tmp_path / "base")
    oracle.load_base(base, torch.bfloat16).save_pretrained(rounded)
    adapter = oracle.save_adapter(rounded, tmp_path / "adapter", strength=2e-3, **DORA)
    weights = [(w.flatten(), m.flatten()) for _, w, _, m in dense_weights(rounded, adapter)]
    before, after = map(torch.cat, zip(*weights, strict=True))
    kept = after.bfloat16().double()
    expected = {
        "relative_error": float((kept - after).norm() / (after - before).norm()),
        "unchanged_share": float((kept == before).double().mean()),
    }
    assert inspect(adapter)["bfloat16_merge"] == pytest.approx(expected, abs=1e-3)
    assert min(expected.values()) > 0.1


def test_magnitudes_give_away_another_base(inspect, base, base_of, adapter_dir):
    assert inspect(adapter_dir / "dora")["magnitudes"]["looks_trained_on_base"]
    other = inspect(adapter_dir / "dora", "--base", base_of(seed=1))
    assert other["servable"]
    assert not other["magnitudes"]["looks_trained_on_base"]
    assert "trained on" in other["warnings"][0]
    assert inspect(adapter_dir / "lora")["magnitudes"] is None


@pytest.mark.parametrize("name", oracle.MIX)
def test_the_summary_is_the_servers(inspect, server, adapter_dir, name):
    report, entry = inspect(adapter_dir / name), server.admin.get(f"/admin/adapters/{name}").json()
    for field in ("digest", "kind", "rank", "warnings"):
        assert report[field] == entry[field]
    assert report["targets"] == entry["modules"]
    assert 0.8 * entry["bytes"] < report["bytes"] <= entry["bytes"]


@pytest.mark.parametrize(
    ("file", "content"),
    [
        ("adapter_model.safetensors", "cut short"),
        ("adapter_config.json", '{"peft_type": "IA3"}'),
        ("adapter_config.json", None),
        ("tokenizer.json", "{}"),
        ("chat_template.jinja", "\udcff"),
        ("generation_config.json", '{"temperature": -1}'),
    ],
)
def test_it_refuses_what_the_server_refuses(
    server, base, adapter_dir, tmp_path, capsys, file, content
):
    folder = shutil.copytree(adapter_dir / "dora", tmp_path / "bad")
    (folder / file).unlink(missing_ok=True)
    if content:
        (folder / file).write_text(content, errors="surrogateescape")
    with pytest.raises(DoraserveError):
        run("inspect", folder, "--base", base, "--json")
    report = json.loads(capsys.readouterr().out)
    message = server.load("bad", folder).json()["error"]["message"]
    assert report["servable"] is False
    assert report["reason"] == message.replace("adapter bad", f"adapter {folder}", 1)


def test_a_base_that_no_server_takes_is_refused(base_of, tmp_path):
    base = base_of("lfm2", layer_types=["conv", "full_attention"], num_key_value_heads=2)
    with pytest.raises(DoraserveError, match="carries state from token to token"):
        run("inspect", oracle.save_adapter(base, tmp_path, target_modules=["q_proj"]))


def test_a_vision_tower_is_left_out_as_a_server_leaves_it(inspect, base_of, tmp_path):
    adapter = oracle.save_adapter(base_of("gemma3"), tmp_path, target_modules=["q_proj"])
    paths = [module["path"] for module in inspect(adapter)["modules"]]
    assert paths == [f"model.language_model.layers.{n}.self_attn.q_proj" for n in range(2)]


def test_a_refusal_is_exit_status_1(base_of, adapter_dir):
    done = spawn("inspect", "dora", "--base", base_of("gpt2"), cwd=adapter_dir)
    assert done.returncode == 1
    assert "was it trained on this base model?" in done.stderr
    assert "Traceback" not in done.stderr


def test_a_missing_or_damaged_base_is_named(base, adapter_dir, tmp_path):
    folder = shutil.copytree(adapter_dir / "dora", tmp_path / "adapter")
    oracle.edit_config(folder, base_model_name_or_path=None)
    with pytest.raises(DoraserveError, match="give --base"):
        run("inspect", folder)
    damaged = shutil.copytree(base, tmp_path / "base")
    (damaged / "model.safetensors").write_bytes(b"cut short")
    for model in (damaged, tmp_path / "nowhere"):
        with pytest.raises(DoraserveError, match=f"cannot load the base model {model}"):
            run("inspect", folder, "--base", model)


def test_the_table_and_the_plot_keep_names_as_text(base, adapter_dir, tmp_path, capsys):
    folder = shutil.copytree(adapter_dir / "dora", tmp_path / r"$\nosuch{$")
    oracle.edit_config(folder, base_model_name_or_path="\x1b[2Jother")
    run("inspect", folder, "--base", base, "--plot", tmp_path / "plot.png")
    printed = capsys.readouterr().out
    assert printed.count("model.layers.") == 14
    assert r"trained on \x1b[2Jother" in printed
    pixels = torch.from_numpy(imread(tmp_path / "plot.png"))[..., :3]
    assert (pixels.std(-1) > 0.1).sum() > 14 * 20  # Only the points have colour.


def test_a_server_analyses_folder_and_stored_adapters(server, base, adapter_dir):
    server.load("analysed", adapter_dir / "wide").raise_for_status()
    try:
        for name, source in {"dora": "dora", "lora": "lora", "analysed": "wide"}.items():
            report = server.admin.get(f"/admin/adapters/{name}/analysis").json()
            assert_equals_dense(report, base, adapter_dir / source)
    finally:
        server.admin.delete("/admin/adapters/analysed")
    assert server.admin.get("/admin/adapters/analysed/analysis").status_code == 404
    assert server.client.get("/admin/adapters/dora/analysis").status_code == 401
