"""Every setting of an engine, declared once.

A new setting is one field of `Settings`. Its flag, variable, key in a file, `LLM` argument and line of `--help` are all
made from its type and its `About`. A rule that involves two settings goes in `settings_check.py`.
"""

from typing import Annotated, Any, Literal, Self, get_type_hints

from msgspec import Meta, Struct, structs

from tailrace.ipc.about import About, Scope

TOKENS_PER_BLOCK = 16
MAX_LOGPROBS = 100

Count = Annotated[int, Meta(ge=1, le=2**31 - 1)]
Index = Annotated[int, Meta(ge=0, le=2**31 - 1)]
Port = Annotated[int, Meta(ge=0, le=65535)]
Seed = Annotated[int, Meta(ge=0, le=2**62)]
Seconds = Annotated[float, Meta(gt=0, le=1e9)]
_DTYPE_ALIASES = {"half": "float16", "fp16": "float16", "bf16": "bfloat16", "float": "float32", "fp32": "float32"}
_TASK_ALIASES = {
    "none": "auto",
    "text-generation": "generate",
    "classify": "score",
    **dict.fromkeys(("embedding", "text-embedding", "feature-extraction"), "embed"),
}
_QUANTIZATION_ALIASES = {  # vLLM also names a format by the kernel that it would use
    "none": None,
    **dict.fromkeys(("awq_marlin", "auto_awq"), "awq"),
    **dict.fromkeys(("gptq_marlin", "auto_gptq"), "gptq"),
    "modelopt_fp4": "modelopt",
    "fbgemm_fp8": "fp8",
}
_FOR_BROWSERS = About("serving", "", Scope.SERVE, hosts="first", takes_many_words=True)
_FOR_TLS = About("serving", "", Scope.SERVE, hosts="first", is_guard=True)


class MediaLimit(Struct, frozen=True):
    """The longer form of a limit in vLLM. Its other keys, such as `width`, only size vLLM's warm-up."""

    count: Index | None = None


class Settings(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """What the operator asked for. The launcher sends the same record to every process."""

    model: Annotated[
        str,
        About(
            "model",
            "a name on the Hugging Face hub, or a folder",
            Scope.ALL,
            hosts="own",
            aliases=("model_id",),
        ),
    ]
    task: Annotated[
        Literal["auto", "generate", "embed", "score"],
        About(
            "model",
            "what the model is for; auto reads it from the model's files",
            aliases=("convert",),
            value_aliases=_TASK_ALIASES,
        ),
    ] = "auto"
    runner: Annotated[Literal["auto", "generate", "pooling"], About("model", "pooling: embed or score")] = "auto"
    pooler_config: Annotated[
        dict[str, Any],
        About(
            "model",
            'how to pool, as {"pooling_type": "MEAN", "use_activation": false}',
            aliases=("override_pooler_config",),
        ),
    ] = {}
    hf_overrides: Annotated[
        dict[str, Any], About("model", "keys that replace those of config.json", aliases=("model_kwargs",))
    ] = {}
    revision: Annotated[str | None, About("model", "the branch, tag or commit on the hub")] = None
    download_dir: Annotated[
        str | None, About("model", "keep downloads here (default: the hub's cache)", hosts="first")
    ] = None
    tokenizer: Annotated[str | None, About("model", "take the tokenizer from this name or folder", hosts="own")] = None
    served_model_name: Annotated[
        list[str], About("model", "the names that clients see (default: MODEL)", takes_many_words=True)
    ] = []
    chat_template: Annotated[
        str | None, About("model", "a Jinja template, or a file that holds one", hosts="first")
    ] = None
    default_chat_template_kwargs: Annotated[
        dict[str, Any], About("model", "the template's variables, where a request gives none", hosts="first")
    ] = {}
    chat_template_content_format: Annotated[
        Literal["auto", "string", "openai"],
        About("model", "give the template a message's text as a string, or as a list of parts (openai)"),
    ] = "auto"
    max_model_len: Annotated[
        Count | None,
        About(
            "model",
            "tokens of context (default: the model's)",
            aliases=("max_seq_len",),
            value_aliases={"auto": None, "-1": None},
        ),
    ] = None
    dtype: Annotated[
        Literal["auto", "bfloat16", "float16", "float32"],
        About("model", "type of the weights", value_aliases=_DTYPE_ALIASES),
    ] = "auto"
    quantization: Annotated[
        Literal["int8", "int4", "fp8", "awq", "gptq", "compressed-tensors", "modelopt", "mxfp4"] | None,
        About(
            "model",
            "int8, int4 or fp8: quantize the weights while loading; the others only confirm a checkpoint's format",
            short_flag="-q",
            aliases=("quantize",),
            value_aliases=_QUANTIZATION_ALIASES,
        ),
    ] = None
    load_format: Annotated[Literal["auto", "safetensors", "dummy"], About("model", "dummy: random weights")] = "auto"
    trust_remote_code: Annotated[bool, About("model", "allow Python code from the model's folder to run")] = False
    language_model_only: Annotated[bool, About("model", "leave out the vision tower, and refuse images")] = False
    generation_config: Annotated[
        str, About("model", "sampling defaults: the model's (auto), neutral ones (vllm), or a folder's", hosts="first")
    ] = "auto"
    override_generation_config: Annotated[
        dict[str, Any], About("model", 'replace some of those defaults, as {"temperature": 0.6}', hosts="first")
    ] = {}

    enable_lora: Annotated[bool, About("adapters", "serve LoRA adapters beside the base model")] = False
    lora_modules: Annotated[
        list[str], About("adapters", "NAME=PATH of an adapter to load at launch", hosts="first", takes_many_words=True)
    ] = []
    max_loras: Annotated[int, Meta(ge=1, le=256), About("adapters", "adapters in one step; others take turns")] = 4
    max_lora_rank: Annotated[int, Meta(ge=1, le=1024), About("adapters", "the largest rank of an adapter")] = 16
    allow_runtime_lora_updating: Annotated[
        bool,
        About(
            "adapters",
            "let HTTP clients load and unload adapters (default: VLLM_ALLOW_RUNTIME_LORA_UPDATING, or off)",
            Scope.SERVE,
            hosts="first",
        ),
    ] = False

    device: Annotated[Literal["auto", "cpu", "cuda"], About("compute", "where the ranks run")] = "auto"
    backend: Annotated[
        Literal["auto", "plain", "cpu", "cuda"],
        About("compute", "kernels; plain is torch", value_aliases={"pytorch": "auto"}),
    ] = "auto"
    tensor_parallel_size: Annotated[
        int,
        Meta(ge=1, le=1024),
        About(
            "compute",
            "ranks that share the model",
            short_flag="-tp",
            aliases=("tensor_parallel", "tp_size"),
        ),
    ] = 1
    data_parallel_size: Annotated[
        int,
        Meta(ge=1, le=64),
        About("compute", "replicas of the model, each with a scheduler and ranks of its own", short_flag="-dp"),
    ] = 1
    enable_expert_parallel: Annotated[
        bool, About("compute", "give each rank whole experts, instead of a slice of every one", short_flag="-ep")
    ] = False
    num_threads: Annotated[
        Count | None, About("compute", "threads a rank (default: a share of the cores)", hosts="own")
    ] = None
    gpu_memory_utilization: Annotated[
        float, Meta(gt=0, le=1), About("compute", "share of each GPU's memory to use")
    ] = 0.9
    enforce_eager: Annotated[bool, About("compute", "do not capture CUDA graphs")] = False
    batch_invariant: Annotated[
        bool | None,
        About("compute", "identical results under any load, on a GPU too (default: VLLM_BATCH_INVARIANT, or off)"),
    ] = None
    one_shot_all_reduce: Annotated[
        bool, About("compute", "all-reduce small tensors through GPU peer memory instead of NCCL")
    ] = False
    logprobs_mode: Annotated[
        Literal["raw_logprobs", "processed_logprobs"],
        About("compute", "the model's own logprobs, or those after the sampling settings"),
    ] = "raw_logprobs"
    speculative: Annotated[
        str | None,
        About(
            "compute",
            "draft tokens with `ngram`, or with this smaller model",
            hosts="first",
        ),
    ] = None

    max_num_seqs: Annotated[
        Count,
        About(
            "scheduling",
            "sequences that run at once",
            aliases=("max_rolling_batch_size", "max_batch_size"),
        ),
    ] = 256
    max_num_batched_tokens: Annotated[
        Count | None,
        About(
            "scheduling",
            "tokens a step; longer prompts are chunked (default: by device)",
            aliases=("max_rolling_batch_prefill_tokens", "max_num_tokens"),
        ),
    ] = None
    step_budget_ms: Annotated[
        Annotated[float, Meta(ge=0, le=1e9)] | None,
        About("scheduling", "time limit of a step with prefill, while others decode; 0: no limit (default: by model)"),
    ] = None
    scheduling_policy: Annotated[
        Literal["fcfs", "priority"], About("scheduling", "priority: a request with a lower `priority` runs first")
    ] = "fcfs"
    kv_cache_tokens: Annotated[Count | None, About("scheduling", "size of the KV cache (default: by memory)")] = None
    kv_cache_dtype: Annotated[
        Literal["auto", "fp8", "bfloat16", "float16"],
        About("scheduling", "fp8 halves the KV cache", value_aliases={"fp8_e4m3": "fp8"}),
    ] = "auto"
    enable_prefix_caching: Annotated[bool, About("scheduling", "reuse the cache of prompts seen before")] = True
    async_scheduling: Annotated[
        bool | None, About("scheduling", "plan the next step while this one runs (default: by device)")
    ] = None
    seed: Annotated[Seed | None, About("scheduling", "the first seed for requests that give none", Scope.ALL)] = None

    num_postprocess_workers: Annotated[
        Annotated[int, Meta(ge=0, le=256)] | None,
        About(
            "postprocessing",
            "size of the pool; 0 means 1 (default: 1, or by the cores with a GPU)",
            llm_aliases=("_num_postprocess_workers",),
        ),
    ] = None
    plugin: Annotated[
        list[str],
        About(
            "postprocessing",
            "a file or module of formatters, processors, parsers, filters",
            hosts="first",
            aliases=("tool_parser_plugin", "reasoning_parser_plugin"),
        ),
    ] = []
    stream_interval: Annotated[
        Count, About("postprocessing", "tokens in a stream's chunk, after its first", Scope.SERVE, hosts="first")
    ] = 1
    output_filter: Annotated[
        list[str],
        About("postprocessing", "a plugin's filter, to enforce on every route's output", hosts="first", is_guard=True),
    ] = []
    allow_control_tokens: Annotated[
        bool, About("postprocessing", "read control tokens in users' and tools' messages as tokens, not as text")
    ] = False
    tokenizer_cache_bytes: Annotated[
        int, Meta(ge=0), About("postprocessing", "memory of each worker for the token ids of earlier turns")
    ] = 64 * 2**20
    tool_call_parser: Annotated[
        str | None,
        About(
            "postprocessing", "the format of tool calls (default: from the chat template)", llm_aliases=("tool_parser",)
        ),
    ] = None
    reasoning_parser: Annotated[
        str | None, About("postprocessing", "the format of reasoning (default: from the chat template)")
    ] = None
    enable_auto_tool_choice: Annotated[
        bool, About("postprocessing", "fail at start-up if the model has no tool parser")
    ] = False
    lmi_dialect: Annotated[
        Literal["rolling-batch", "async"],
        About(
            "postprocessing",
            "the dialect of LMI bodies",
            Scope.SERVE | Scope.OFFLINE,
            switches={"async_mode": {True: "async", False: "rolling-batch"}},
        ),
    ] = "rolling-batch"
    output_formatter: Annotated[
        str | None, About("postprocessing", "for LMI requests that name none", Scope.SERVE | Scope.OFFLINE)
    ] = None
    tgi_compat: Annotated[
        bool, About("postprocessing", "answer LMI requests as TGI does", Scope.SERVE | Scope.OFFLINE)
    ] = False

    host: Annotated[str, About("serving", "the address that HTTP and gRPC listen on", Scope.SERVE, hosts="first")] = (
        "127.0.0.1"
    )
    port: Annotated[Port, About("serving", "the HTTP port; 0 takes a free one", Scope.SERVE, hosts="first")] = 8000
    health_port: Annotated[
        Port | None,
        About(
            "serving",
            "answer health probes on this port; the HTTP port then opens when ready and closes at SIGTERM",
            Scope.SERVE,
            hosts="own",
        ),
    ] = None
    headless: Annotated[
        bool, About("serving", "open no HTTP port; hosts after the first never do", Scope.SERVE, hosts="first")
    ] = False
    grpc_port: Annotated[
        Port | None, About("serving", "serve the VllmEngine gRPC service on this port", Scope.SERVE, hosts="first")
    ] = None
    kv_transfer_port: Annotated[
        Port | None, About("serving", "let other engines fetch prefilled KV blocks from this port", Scope.SERVE)
    ] = None
    kv_transfer_peer: Annotated[
        list[str], About("serving", "HOST:PORT of an engine that KV blocks may be fetched from", Scope.SERVE)
    ] = []
    endpoint: Annotated[
        str | None,
        About("serving", "the ZeroMQ client endpoint (default: an ipc file)", Scope.SERVE | Scope.LLM, hosts="first"),
    ] = None
    api_key: Annotated[
        list[str],
        About(
            "serving",
            "a bearer token that clients must send (default: VLLM_API_KEY)",
            Scope.SERVE,
            hosts="first",
            is_secret=True,
            is_guard=True,
            takes_many_words=True,
        ),
    ] = []
    allowed_hosts: Annotated[
        list[str],
        About(
            "serving",
            "refuse HTTP requests whose Host is another, against DNS rebinding; `*` is a wildcard",
            Scope.SERVE,
            hosts="first",
            is_guard=True,
            takes_many_words=True,
        ),
    ] = []
    allowed_origins: Annotated[
        list[str], _FOR_BROWSERS._replace(help="let pages of these sites call the server (CORS); `*` is any")
    ] = []
    allowed_methods: Annotated[
        list[str], _FOR_BROWSERS._replace(help="the methods that they may use (default: any)", is_guard=True)
    ] = []
    allowed_headers: Annotated[
        list[str], _FOR_BROWSERS._replace(help="the headers that they may send (default: any)", is_guard=True)
    ] = []
    allow_credentials: Annotated[bool, _FOR_BROWSERS._replace(help="let them send cookies, as for a proxy's login")] = (
        False
    )
    ssl_certfile: Annotated[str | None, _FOR_TLS._replace(help="serve HTTP and gRPC over TLS, with this PEM file")] = (
        None
    )
    ssl_keyfile: Annotated[str | None, _FOR_TLS._replace(help="its private key, if that is in another file")] = None
    ssl_ca_certs: Annotated[str | None, _FOR_TLS._replace(help="the authorities that sign clients' certificates")] = (
        None
    )
    ssl_cert_reqs: Annotated[
        int,
        Meta(ge=0, le=2),
        _FOR_TLS._replace(help="a client's certificate is ignored (0), optional (1) or needed (2)"),
    ] = 0
    ssl_ciphers: Annotated[str | None, _FOR_TLS._replace(help="for TLS 1.2, in OpenSSL's notation", is_guard=False)] = (
        None
    )
    server_dev_mode: Annotated[
        bool,
        About(
            "serving",
            "let HTTP clients pause the engine and replace its weights (default: VLLM_SERVER_DEV_MODE, or off)",
            Scope.SERVE,
            hosts="first",
        ),
    ] = False
    api_server_count: Annotated[
        Annotated[int, Meta(ge=1, le=64)] | None,
        About(
            "serving",
            "processes that share the HTTP port (default: 1, or by the cores with a GPU)",
            Scope.SERVE,
            short_flag="-asc",
        ),
    ] = None
    log_stats: Annotated[
        bool,
        About(
            "serving",
            "log the rates of tokens every ten seconds",
            Scope.SERVE | Scope.LLM,
            switches={"disable_log_stats": {True: False, False: True}},
        ),
    ] = True
    log_level: Annotated[
        Literal["debug", "info", "warning", "error"],
        About(
            "serving",
            "how much to log",
            hosts="first",
            aliases=("uvicorn_log_level",),
            value_aliases={"critical": "error", "trace": "debug"},
        ),
    ] = "info"
    log_format: Annotated[
        Literal["text", "json"],
        About("serving", "how each line of the log is written", hosts="first"),
    ] = "text"
    enable_log_requests: Annotated[
        bool,
        About(
            "serving",
            "log a line for each finished request, with its timings and never its text",
            hosts="first",
            switches={"disable_log_requests": {True: False, False: True}},
        ),
    ] = False
    otlp_traces_endpoint: Annotated[
        str | None,
        About(
            "serving",
            "send a span for each request to the OpenTelemetry collector at this address",
            hosts="first",
        ),
    ] = None

    nnodes: Annotated[
        Count | None,
        About("hosts", "hosts that share the ranks (default: the job's tasks)", hosts="first", short_flag="-n"),
    ] = None
    node_rank: Annotated[
        Index | None, About("hosts", "which of them this is; 0 answers the clients", hosts="first", short_flag="-r")
    ] = None
    master_addr: Annotated[str | None, About("hosts", "the address of host 0", hosts="first")] = None
    master_port: Annotated[
        Port | None, About("hosts", "where host 0 awaits the others (default: 29501, or by the job)", hosts="first")
    ] = None
    worker_endpoint: Annotated[
        str | None,
        About("hosts", "let `tailrace worker` join at tcp://HOST:PORT, and the next 1 + dp ports", hosts="first"),
    ] = None
    key_file: Annotated[
        str | None,
        About("hosts", "the key from `tailrace keygen`, which every peer must hold", Scope.ALL, hosts="first"),
    ] = None
    plaintext_endpoint: Annotated[bool, About("hosts", "open a TCP --endpoint to anyone, without the key")] = False

    max_queued_requests: Annotated[
        int,
        Meta(ge=0),
        About(
            "limits",
            "open requests beyond --max-num-seqs; more are answered 429",
            aliases=("job_queue_size",),
        ),
    ] = 4096
    max_queue_time: Annotated[
        Seconds | None, About("limits", "seconds that a request may wait to start; then it is answered 429")
    ] = None
    max_request_bytes: Annotated[Count, About("limits", "size of a request's body")] = 32 * 2**20
    max_request_memory: Annotated[
        Annotated[int, Meta(ge=2**20, le=2**50)] | None,
        About("limits", "bytes that open requests may hold together (default: 1 GiB, or more with gRPC or a GPU)"),
    ] = None
    max_image_pixels: Annotated[Count, About("limits", "pixels of one image in a request")] = 8192 * 4096
    limit_mm_per_prompt: Annotated[
        dict[Literal["image", "video", "audio"], Index | MediaLimit],
        About("limits", 'images in one prompt, as {"image": 4}; video and audio are never taken'),
    ] = {}
    max_logprobs: Annotated[
        int,
        Meta(ge=0, le=MAX_LOGPROBS),
        About("limits", "the most top logprobs that a request may ask for", value_aliases={"-1": MAX_LOGPROBS}),
    ] = MAX_LOGPROBS
    max_unread_bytes: Annotated[
        Count, About("limits", "end a stream whose client leaves more bytes than this unread")
    ] = 8 * 2**20
    step_timeout: Annotated[Seconds, About("limits", "seconds a step may take before ranks are replaced")] = 120.0
    drain_timeout: Annotated[
        float,
        Meta(ge=0, le=1e9),
        About(
            "limits",
            "seconds that requests get to finish after SIGTERM",
            Scope.SERVE | Scope.OFFLINE,
            aliases=("shutdown_timeout",),
        ),
    ] = 30.0
    max_restarts: Annotated[
        int, Meta(ge=0), About("limits", "restarts before a replica is given up; ten healthy minutes reset the count")
    ] = 5

    replay: Annotated[str | None, About("replay", "play this trace in place of a model", hosts="own")] = None
    replay_step_ms: Annotated[
        float, Meta(ge=0, le=1e6), About("replay", "the least time that a replayed step takes")
    ] = 0.0
    record: Annotated[str | None, About("replay", "append every generated sequence to this trace", hosts="first")] = (
        None
    )

    @property
    def max_grpc_request_bytes(self) -> int:
        """Images arrive there as tensors of floats, many times the size of their files."""
        return 8 * self.max_request_bytes

    @property
    def request_memory_bytes(self) -> int:
        """By default there is room for the largest body, and for what is made of it."""
        largest = self.max_request_bytes if self.grpc_port is None else self.max_grpc_request_bytes
        return self.max_request_memory or max(2**30, 7 * largest)

    @property
    def max_tokenizer_cache_bytes(self) -> int:
        """Without prefix caching, nothing of one prompt is kept for the next."""
        return self.tokenizer_cache_bytes if self.enable_prefix_caching else 0

    @property
    def max_images(self) -> int | None:
        """In one prompt. With 0 the ranks leave the vision tower out; with None the context is the only limit."""
        limit = 0 if self.language_model_only else self.limit_mm_per_prompt.get("image")
        return limit.count if isinstance(limit, MediaLimit) else limit

    @property
    def reports_requests(self) -> bool:
        """Schedulers and workers tell the router the figures of every request."""
        return self.enable_log_requests or bool(self.otlp_traces_endpoint)

    @property
    def transfers_kv(self) -> bool:
        """It gives KV blocks to other engines, or fetches theirs."""
        return self.kv_transfer_port is not None or bool(self.kv_transfer_peer)

    @property
    def num_ranks(self) -> int:
        """Over all replicas."""
        return self.tensor_parallel_size * self.data_parallel_size

    @property
    def model_names(self) -> list[str]:
        return self.served_model_name or [self.model]

    def without_secrets(self) -> Self:
        defaults = Settings(model=self.model)
        return structs.replace(self, **{name: getattr(defaults, name) for name in ABOUT if ABOUT[name].is_secret})


ABOUT: dict[str, About] = {
    name: hint.__metadata__[-1] for name, hint in get_type_hints(Settings, include_extras=True).items()
}
