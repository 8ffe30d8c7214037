"""From options to a checked, warm model with its KV cache."""

import gc
import logging
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from transformers import PreTrainedConfig, PreTrainedModel

from dora_adapters.operator import Operator
from doraserve.errors import StartupError
from doraserve.model import check, host, vetting, warmup
from doraserve.model.fingerprint import Fingerprint, fingerprint
from doraserve.model.graphs import Graphs
from doraserve.model.kernels import Kernels
from doraserve.model.memory import Budgets, share_out
from doraserve.model.pretrained import prepare, pretrained
from doraserve.model.recurrent import state_bytes
from doraserve.model.runner import Runner
from doraserve.model.served import ServedModel
from doraserve.model.variants import Variants
from doraserve.options import Options
from doraserve.scheduling.scheduler import Limits
from doraserve.sizes import format_size

log = logging.getLogger(__name__)

DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}
STATE_SHARE = 0.1  # Of the device's memory, for the states of a hybrid model's requests.

ModelSource = Callable[[torch.device, torch.dtype], PreTrainedModel]


@dataclass(frozen=True)
class Loaded:
    runner: Runner
    budgets: Budgets
    pages: int
    max_length: int
    fingerprint: Fingerprint
    # Why the kernels that were wanted are not the ones in use.
    fallback: str | None


def load(options: Options, source: ModelSource | None = None) -> Loaded:
    """Load `options.model`, or what `source` makes, on the fastest kernels that pass the check."""
    device = _device(options.device)
    if device.type == "cuda":
        torch.cuda.set_device(device)
    dtype = _dtype(options.dtype, device)
    source = source or partial(pretrained, options)
    fallback = None
    if options.kernels != "torch":
        try:
            return _build(
                options, source(device, dtype), _fast_kernels(options, device, dtype), None
            )
        except StartupError:
            raise
        except Exception as error:
            if options.kernels != "auto":
                raise StartupError(
                    f"the {options.kernels} kernels cannot serve: {error}"
                ) from error
            fallback = f"{type(error).__name__}: {error}"
            log.exception("The fast kernels cannot serve, so plain torch does, far more slowly")
        gc.collect()
        torch.cuda.empty_cache()
    try:
        return _build(options, source(device, dtype), Kernels(Operator(device, dtype)), fallback)
    except StartupError:
        raise
    except Exception as error:
        raise StartupError(f"{options.model} cannot be served exactly: {error}") from error


def _fast_kernels(options: Options, device: torch.device, dtype: torch.dtype) -> Kernels:
    # Imported here: each compiles as it loads, and neither is needed where the other serves.
    if options.kernels == "triton" or (options.kernels == "auto" and device.type == "cuda"):
        from doraserve.model.gpu.kernels import TritonKernels

        return TritonKernels(device, dtype)
    if device.type != "cpu":
        raise StartupError("--kernels numba needs --device cpu")
    from doraserve.model.cpu.kernels import CpuKernels

    return CpuKernels(dtype)


@torch.no_grad()
def _build(
    options: Options, plain: PreTrainedModel, kernels: Kernels, fallback: str | None
) -> Loaded:
    longest = _vetted_length(options, plain)
    samples = fingerprint(plain)
    reference = check.Reference.of(plain, kernels.dtype, longest)
    limits = _limits(options, kernels.device, state_bytes(plain))
    model = ServedModel(plain, kernels, limits, longest)
    runner, variants = Runner(model), Variants(model)
    probe = variants.place(variants.pack(reference.probe), reference.probe.vocab_size)
    context_pages = -(-longest // kernels.page_size)
    budgets = share_out(options, warmup.measure(runner, probe, longest))
    pages = min(budgets.kv // model.page_bytes, context_pages * model.batch.limits.sequences)
    max_length = min(longest, pages * kernels.page_size)
    if max_length < longest:
        problem = (
            f"the KV cache ({format_size(budgets.kv)}) holds {max_length} tokens, not {longest}; "
            "lower --max-model-len, or raise --memory-fraction or --kv-cache-memory"
        )
        if options.max_model_len or not pages:
            raise StartupError(problem)
        log.warning("Serving a shorter context: %s", problem)
    model.allocate_cache(max(pages, check.PAGES))
    if options.kv_cache_memory:  # Take it from the system now, and not in the middle of steps.
        for layer in model.attention:
            layer.keys.zero_()
            layer.values.zero_()
    if model.can_be_captured:
        runner.graphs = Graphs(model)
        runner.graphs.capture_base()
    error = reference.verify(runner, probe)
    model.batch.clear()
    log.info("Start-up check passed: error %.2g, tolerance %.2g", error, reference.tolerance)
    return Loaded(runner, budgets, pages, max_length, samples, fallback)


def _vetted_length(options: Options, plain: PreTrainedModel) -> int:
    """The context to serve. Refuses a model that no kernels could serve over all of it."""
    try:
        prepare(plain, options)
        attention = vetting.require_packable(plain)
        longest = _max_length(options, plain.config.get_text_config())
        vetting.require_plain_masks(attention, longest, plain.device)
    except Exception as error:
        cause = error if isinstance(error, StartupError) else f"{type(error).__name__}: {error}"
        raise StartupError(
            f"cannot serve {options.model} ({plain.config.model_type}): {cause}"
        ) from error
    return longest


def _device(name: str) -> torch.device:
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    kind, _, index = name.partition(":")
    if name == "cpu":
        return torch.device(name)
    if kind != "cuda" or not (index or "0").isdigit():
        raise StartupError(f"--device must be auto, cpu, cuda or cuda:N, not {name}")
    if int(index or 0) >= torch.cuda.device_count():
        raise StartupError(f"--device {name}: torch sees {torch.cuda.device_count()} CUDA devices")
    return torch.device(kind, int(index or 0))


def _dtype(name: str, device: torch.device) -> torch.dtype:
    if name == "auto" and device.type == "cpu":
        return torch.bfloat16 if host.has_native_bfloat16() else torch.float32
    if name == "auto":
        return torch.bfloat16 if torch.cuda.get_device_capability(device)[0] >= 8 else torch.float16
    if name not in DTYPES:
        raise StartupError(f"--dtype must be auto, {', '.join(DTYPES)}, not {name}")
    return DTYPES[name]


def _max_length(options: Options, config: PreTrainedConfig) -> int:
    limit: int | None = getattr(config, "max_position_embeddings", options.max_model_len)
    if limit is None:
        raise StartupError("its config gives no context length; give --max-model-len")
    rope = getattr(config, "rope_parameters", None) or {}
    if rope.get("rope_type") == "yarn":
        limit = max(limit, int(rope["original_max_position_embeddings"] * (rope["factor"] or 1)))
    if options.max_model_len is not None and not 4 <= options.max_model_len <= limit:
        raise StartupError(f"--max-model-len must be from 4 to the model's {limit}")
    return options.max_model_len or limit


def _limits(options: Options, device: torch.device, state: int) -> Limits:
    tokens, sequences = (4096, 256) if device.type == "cuda" else (256, 128)
    if state:
        on_gpu = device.type == "cuda"
        total = torch.cuda.mem_get_info(device)[1] if on_gpu else host.memory_limit()
        sequences = max(1, min(sequences, int(STATE_SHARE * total) // state))
    tokens = options.max_batch_tokens or max(tokens, options.max_running or 0)
    sequences = options.max_running or min(sequences, tokens)
    if not 1 <= sequences <= tokens or tokens < 2:
        raise StartupError("--max-batch-tokens must be at least 2, and at least --max-running")
    return Limits(tokens, sequences)
