"""Decoding, prefill and LoRA on a GPU, beside transformers and PEFT: python -m benchmarks.gpu

Weights are random, so nothing is downloaded. Each side runs in a process of its own with a share of the time limit,
and whatever fails or runs out of time is listed as such.
"""

import argparse
import json
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch

import fakmodels
from fakmodels import ops
from fakmodels.layers.matrices import named_matrices
from fakmodels.lora import add_lora
from fakmodels.utils.devices import choose_device

MODELS = ["qwen3-0.6b", "qwen3-8b", "gpt-oss-20b"]
RANK = 8
PROMPT = 16
SHARES = {"fakmodels": 2, "mxfp4": 1, "transformers": 3}  # of the time; compiling a peer takes most


class Bench:
    """Times one model's tasks, and prints each result as a line of JSON."""

    def __init__(self, options: argparse.Namespace, name: str) -> None:
        self.options = options
        self.name = name
        self.device = choose_device(options.device)
        self.shape = fakmodels.build(name, device="meta", dtype=torch.bfloat16)
        self.has_experts = any("experts" in name for name, _ in self.shape.named_parameters())
        self.ids = torch.randint(self.shape.spec.vocab_size, (1, options.tokens), device=self.device)

    def measure(self, task: str, runner: str, work: Callable[[], object], **extra: float) -> None:
        tokens, repeats = (self.options.new_tokens, 1) if task == "decode" else (self.options.tokens, 2)
        result: dict[str, Any] = {"task": task, "runner": runner, **extra}
        try:
            with torch.set_grad_enabled(task == "lora"):
                work()  # compiles
                if self.device.type == "cuda":
                    torch.cuda.reset_peak_memory_stats(self.device)
                result["rate"] = tokens / min(seconds(work, self.device) for _ in range(repeats))
            if self.device.type == "cuda":
                result["peak"] = torch.cuda.max_memory_allocated(self.device)
        except Exception as error:  # one peer's failure must not cost the other figures
            result["error"] = f"{type(error).__name__}: {error}".splitlines()[0][:100]
        print(json.dumps(result), flush=True)

    def ours(self, mxfp4: bool) -> None:
        model = with_mxfp4_experts(self.shape, self.device) if mxfp4 else self.dense()
        backends = self.options.backends[:1] if mxfp4 else self.options.backends
        weights = ", MXFP4" if mxfp4 else ""
        runners = {backend: f"fakmodels, {backend}{weights}" for backend in backends}
        generate = partial(fakmodels.generate, model, self.ids[:, :PROMPT], self.options.new_tokens, 0.0, stop_ids=())
        for backend, runner in runners.items():
            with using(backend):
                self.measure("decode", runner, generate, bytes=bytes_per_token(model))
                self.measure("prefill", runner, lambda: model(self.ids, cache=model.new_cache(), logits_to_keep=1))
        add_lora(model, rank=RANK).checkpoint_activations().train()
        for backend, runner in runners.items():
            with using(backend):
                self.measure("lora", runner, trainer(model, lambda: model(self.ids, labels=self.ids)))

    def dense(self) -> fakmodels.Decoder:
        return fakmodels.build(self.name, device=self.device, dtype=torch.bfloat16).eval()

    def peers(self) -> None:
        import peft
        import transformers

        settings = json.loads(json.dumps(self.shape.origin.config))  # a copy that transformers may change
        settings.pop("quantization_config", None)
        with self.device:
            config = transformers.AutoConfig.for_model(**settings)
            model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
        model.generation_config.eos_token_id = None
        prompt = self.ids[:, :PROMPT]
        generate = partial(model.generate, prompt, max_new_tokens=self.options.new_tokens, do_sample=False)
        self.measure("decode", "transformers", generate)
        compiled = "compiled " if self.device.type == "cuda" else ""  # generate does so by itself, on CUDA alone
        self.measure(
            "decode", f"transformers, {compiled}static cache", partial(generate, cache_implementation="static")
        )
        flex = config.model_type == "gpt_oss" and self.device.type == "cuda"  # its one fused attention with sinks
        if flex:
            model.set_attn_implementation("flex_attention")
        attention = ", flex" if flex else ""
        self.measure("prefill", f"transformers{attention}", partial(model, self.ids, logits_to_keep=1))

        liger = self.device.type == "cuda" and apply_liger(model)
        model.gradient_checkpointing_enable({"use_reentrant": False})
        projections = ["q_proj", "k_proj", "v_proj", "o_proj"]
        if not self.has_experts:
            projections += ["gate_proj", "up_proj", "down_proj"]
        stacks = ["experts.gate_up_proj", "experts.down_proj"] if self.has_experts else None
        lora = peft.LoraConfig(r=RANK, lora_alpha=2 * RANK, target_modules=projections, target_parameters=stacks)
        adapted = peft.get_peft_model(model, lora).train()
        step = trainer(adapted, lambda: adapted(self.ids, labels=self.ids, use_cache=False).loss)
        self.measure("lora", f"PEFT {'with' if liger else 'without'} Liger{attention}", step)


def using(backend: str) -> Any:
    return nullcontext() if backend == "default" else ops.use_backend(backend)


def apply_liger(model: Any) -> bool:
    try:
        from liger_kernel.transformers import _apply_liger_kernel_to_instance
    except ImportError:
        return False
    _apply_liger_kernel_to_instance(model)
    return True


def with_mxfp4_experts(model: fakmodels.Decoder, device: torch.device) -> fakmodels.Decoder:
    """Fill a meta model as gpt-oss is published, without ever holding its experts dense."""
    stacks = [(module, name) for _, module, name in named_matrices(model) if name != "weight"]
    for module, name in stacks:
        module.pack(name, ops.Packed.empty(module.matrix(name).shape, "mxfp4", torch.device("meta")))
    for module in model.to_empty(device=device).modules():
        if hasattr(module, "reset_parameters"):
            module.reset_parameters()
    for module, name in stacks:
        module.matrix(name).blocks.random_()
        module.matrix(name).scales.fill_(120)
    return model.eval()


def trainer(model: torch.nn.Module, loss: Callable[[], torch.Tensor]) -> Callable[[], None]:
    adapters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(adapters, lr=1e-5, fused=True)

    def step() -> None:
        loss().backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def bytes_per_token(model: fakmodels.Decoder) -> float:
    """The matrices that a decode step reads: the head, and in each layer all but the idle experts."""
    total = 0.0
    for path, module, name in named_matrices(model):
        matrix = module.matrix(name)
        share = 1 if name == "weight" else module.spec.k / module.spec.experts
        if not path.endswith("embed_tokens"):
            total += share * (matrix.nbytes if torch.is_tensor(matrix) else matrix.blocks.nbytes + matrix.scales.nbytes)
    return total


def seconds(work: Callable[[], object], device: torch.device) -> float:
    synchronize = torch.get_device_module(device).synchronize
    synchronize()
    start = time.perf_counter()
    work()
    synchronize()
    return time.perf_counter() - start


def copy_bandwidth(device: torch.device) -> float:
    """Bytes read and written per second. A card's nominal figure is somewhat higher."""
    source, target = torch.zeros(2, 2**24 if device.type == "cpu" else 2**28, device=device)
    return 2 * source.nbytes / min(seconds(partial(target.copy_, source), device) for _ in range(5))


def command_for(side: str, name: str) -> list[str]:
    return [sys.executable, "-m", "benchmarks.gpu", *sys.argv[1:], "--models", name, "--side", side]


def run_side(side: str, name: str, limit: float) -> list[dict[str, Any]]:
    with subprocess.Popen(command_for(side, name), stdout=subprocess.PIPE, text=True) as process:
        try:
            output = process.communicate(timeout=limit)[0]
            failure = process.returncode and f"exit status {process.returncode}"
        except subprocess.TimeoutExpired:
            process.kill()
            output = process.communicate()[0]
            failure = "out of time: raise --minutes"
    results = [json.loads(line) for line in output.splitlines() if line.startswith('{"task"')]
    if failure:
        results.append({"task": "the rest", "runner": side, "error": failure})
    return results


def report(name: str, results: list[dict[str, Any]], bandwidth: float) -> None:
    for result in sorted(results, key=lambda result: result["task"]):
        cells = [result.get("error", ""), "", "", ""]
        if "rate" in result:
            rivals = [r for r in results if r["task"] == result["task"] and not r["runner"].startswith("fakmodels")]
            best = max((rival.get("rate", 0) for rival in rivals), default=0)
            cells = [
                f"{result['rate']:,.1f}",
                f"{result['rate'] / best:.2f}x" if best else "",
                f"{result['peak'] / 2**30:.1f}" if "peak" in result else "",
                f"{result['rate'] * result['bytes'] / bandwidth:.0%}" if "bytes" in result else "",
            ]
        print("|", " | ".join([name, result["task"], result["runner"], *cells]), "|", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--models", nargs="+", default=MODELS, help="names of configs")
    parser.add_argument("--tokens", type=int, default=4096, help="in a prefill and in a training step")
    parser.add_argument("--new-tokens", type=int, default=192, help="to decode")
    parser.add_argument("--minutes", type=float, default=10, help="the limit for the whole run")
    parser.add_argument(
        "--backends",
        nargs="+",
        default=["default", "portable"],
        choices=["default", "portable", "triton"],
        help="triton runs the kernels without their guard; MXFP4 runs on the first alone",
    )
    parser.add_argument("--side", choices=SHARES, help=argparse.SUPPRESS)
    options = parser.parse_args()
    try:
        device = choose_device(options.device)
        benches = [Bench(options, name) for name in options.models]
    except (ValueError, OSError) as error:
        parser.error(str(error))
    if device.type == "cuda" and device.index is not None:
        torch.cuda.set_device(device)
    if options.side:
        return benches[0].peers() if options.side == "transformers" else benches[0].ours(options.side == "mxfp4")

    sides = {b.name: [s for s in SHARES if s != "mxfp4" or isinstance(b.shape, fakmodels.GptOss)] for b in benches}
    bandwidth = copy_bandwidth(device)
    if device.type == "cuda":
        torch.cuda.empty_cache()
    card = torch.cuda.get_device_name(device) if device.type == "cuda" else device.type
    print(f"{card}, torch {torch.__version__}, copies at {bandwidth / 1e9:,.0f} GB/s. bfloat16 unless it says MXFP4.")
    print(f"LoRA has rank {RANK} on every projection, with checkpointing, at {options.tokens:,} tokens.\n")
    print("| Model | Task | Runner | Tokens/s | To the best peer | Peak GiB | Of the bandwidth |\n" + "|---" * 7 + "|")
    start = time.monotonic()
    shares_left = sum(SHARES[side] for each in sides.values() for side in each)
    for name, each in sides.items():
        results = []
        for side in each:
            time_left = 60 * options.minutes - (time.monotonic() - start)
            results += run_side(side, name, time_left * SHARES[side] / shares_left)
            shares_left -= SHARES[side]
        report(name, results, bandwidth)


if __name__ == "__main__":
    main()
