"""`fakmodels serve`."""

import ipaddress
import logging
import os
from dataclasses import dataclass, field, fields
from typing import Annotated

from tyro.conf import DisallowNone, UseAppendAction

from ..utils.validation import MustBe, validated
from .engine_options import EngineOptions

log = logging.getLogger("fakmodels")


@dataclass(kw_only=True)
class Options(EngineOptions):
    """Serve a model through OpenAI's and Anthropic's HTTP APIs."""

    adapter: UseAppendAction[list[str]] = field(default_factory=list)  # type: ignore[assignment]
    """A LoRA adapter's folder or hub id. Or NAME=FOLDER, any number of times: a request's `model` then picks one."""
    host: str = "127.0.0.1"
    """The address to listen on. By default only this machine can connect."""
    port: int = 8000
    """0 takes any free one."""
    api_key: DisallowNone[str | None] = None
    """The key that clients must send. By default $FAKMODELS_API_KEY, if that is set."""
    allow_origin: UseAppendAction[list[str]] = field(default_factory=list)
    """A web page that may call the server, such as http://localhost:3000. May be given more than once."""
    name: DisallowNone[str | None] = None
    """The model's name for clients. By default what --model says."""
    max_batch: int | None = None
    """How many answers are decoded together. By default 16, or 256 on an NVIDIA GPU."""
    max_queue: int = 256
    """How many more may wait. Past that, requests get status 429."""
    cache_gib: float | None = None
    """Memory for keys and values, in each process. By default half of what is free once the model is loaded."""


def check(options: Options) -> None:
    validated(Annotated[int, MustBe("1 or more", ge=1)] | None, options.max_batch, "--max-batch")
    validated(Annotated[int, MustBe("0 or more", ge=0)], options.max_queue, "--max-queue")
    validated(Annotated[float, MustBe("above 0", gt=0, allow_inf_nan=False)] | None, options.cache_gib, "--cache-gib")


def run(options: Options) -> None:
    name = options.name or options.model
    only_adapter, adapters = _adapters(options.adapter, name)
    shared = {each.name: getattr(options, each.name) for each in fields(EngineOptions)}
    shared["adapter"] = only_adapter
    engine_options = EngineOptions(**shared)

    from .. import server
    from ..utils.devices import free_memory, gibibytes

    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")  # each text has a thread, and the cores are the model's
    with server.bind(options.host, options.port) as listener, engine_options.team() as team:
        access = server.Access(
            api_key=os.environ.get("FAKMODELS_API_KEY") if options.api_key is None else options.api_key,
            origins=tuple(origin.lower().removesuffix("/") for origin in options.allow_origin),
            local=ipaddress.ip_address(listener.getsockname()[0]).is_loopback,
        )
        if not access.local and access.api_key is None:
            log.warning("Warning: anyone who can reach %s can use the model. Set a key with --api-key.", options.host)

        model = engine_options.load(team)
        tokenizer = engine_options.load_tokenizer()
        free = team.free_memory if team else free_memory(model.device)
        cache_bytes = free // 2 if options.cache_gib is None else int(options.cache_gib * 2**30)
        engine = engine_options.start_engine(
            model, tokenizer, team, adapters=adapters, max_batch=options.max_batch, cache_bytes=cache_bytes
        )
        log.info(
            "Serving %s on %s, with a context of %s tokens and at most %s of cache",
            name,
            model.device,
            f"{engine.context:,}",
            gibibytes(cache_bytes),
        )
        if adapters:
            log.info("A request's model may also be an adapter: %s", ", ".join(adapters))
        if options.draft_model:
            log.info("Drafting with %s; /metrics counts the tokens that are drafted and accepted", options.draft_model)
        capacity = engine.max_batch + options.max_queue
        server.run(server.create_app(engine, tokenizer, name=name, access=access, capacity=capacity), listener)


def _adapters(flags: list[str], model_name: str) -> tuple[str | None, dict[str, str]]:
    """The one that becomes part of the model, or else those that are served beside it. A folder may be called lr=1."""
    if len(flags) == 1 and ("=" not in flags[0] or os.path.isdir(os.path.expanduser(flags[0]))):
        return flags[0], {}
    adapters: dict[str, str] = {}
    for flag in flags:
        name, _, folder = flag.partition("=")
        if not name or not folder:
            raise ValueError(f"--adapter {flag} must be NAME=FOLDER; only a lone adapter may go without a name")
        if name in (model_name, *adapters):
            raise ValueError(f"--adapter {flag}: the name {name!r} is taken")
        adapters[name] = folder
    return None, adapters
