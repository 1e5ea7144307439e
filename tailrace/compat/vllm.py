"""The arguments of `vllm serve` and of vLLM's `LLM` that are no setting of ours, those of older releases included."""

from tailrace.compat.rules import Json, Meaning, Rule, hints, only, refused, usually
from tailrace.compat.speculation import read_speculative_config
from tailrace.ipc.settings import TOKENS_PER_BLOCK

# Flags for one key of an object.
KEYS = {
    "rope_scaling": "hf_overrides.rope_scaling",
    "rope_theta": "hf_overrides.rope_theta",
    "spec_method": "speculative_config.method",
    "spec_model": "speculative_config.model",
    "spec_tokens": "speculative_config.num_speculative_tokens",
    "speculative_model": "speculative_config.model",
    "num_speculative_tokens": "speculative_config.num_speculative_tokens",
}
SHORT_FLAGS = {
    "attention_config": "-ac",
    "compilation_config": "-cc",
    "data_parallel_address": "-dpa",
    "data_parallel_backend": "-dpb",
    "data_parallel_external_lb": "-dpe",
    "data_parallel_hybrid_lb": "-dph",
    "data_parallel_rank": "-dpn",
    "data_parallel_rpc_port": "-dpp",
    "data_parallel_size_local": "-dpl",
    "data_parallel_start_rank": "-dpr",
    "decode_context_parallel_size": "-dcp",
    "optimization_level": "-O",
    "pipeline_parallel_size": "-pp",
    "prefill_context_parallel_size": "-pcp",
    "speculative_config": "-sc",
}
SECRETS = ("hf_token",)
# Other loaders and layouts of the same weights. Tailrace reads the safetensors files that config.json describes.
SAME_WEIGHTS = ("fastsafetensors", "hf", "instanttensor", "mistral", "npcache", "pt", "runai_streamer")

_COMPILATION = (
    hints("json", "compilation_config kernel_config ir_op_priority additional_config")
    | hints("words", "cudagraph_capture_sizes cuda_graph_sizes")
    | hints("switch", "enable_flashinfer_autotune monokernel use_fp64_gumbel")
    | hints("value", "optimization_level performance_mode max_cudagraph_capture_size max_seq_len_to_capture")
)
_KERNELS = (
    hints("json", "attention_config mamba_config")
    | hints(
        "switch",
        """disable_cascade_attn use_replayssm enable_mamba_cache_stochastic_rounding specialize_active_lora
        fully_sharded_loras enable_flash_late_interaction enable_batch_sharded_sampling""",
    )
    | hints(
        "value",
        """attention_backend moe_backend linear_backend mamba_backend mamba_ssu_algorithm mamba_cache_philox_rounds
        gdn_prefill_backend kda_prefill_backend kda_decode_backend sparse_indexer_topk_backend replayssm_buffer_len""",
    )
)
_MEMORY = (
    hints("words", "cpu_offload_params offload_params sleep_preserve_parameter_names")
    | hints(
        "switch",
        """disable_hybrid_kv_cache_manager enable_extensible_kv_cache kv_sharing_fast_prefill use_v2_block_manager
        enable_mamba_shared_prefix_checkpoint enable_cumem_allocator sleep_mode_offload_cudagraph""",
    )
    | hints(
        "value",
        """swap_space kv_cache_memory_bytes kv_cache_memory num_gpu_blocks_override prefix_caching_hash_algo watermark
        prefix_cache_retention_interval prefix_match_unit mamba_cache_mode mamba_block_size mamba_cache_dtype
        mamba_ssm_cache_dtype kv_offloading_size kv_offloading_backend offload_backend offload_group_size
        offload_num_in_group offload_prefetch_step max_cpu_loras lora_extra_vocab_size sleep_mode_backend""",
    )
)
_SCHEDULING = hints(
    "switch", "scheduler_reserve_full_isl long_prefill_token_threshold_adaptive multi_step_stream_outputs"
) | hints(
    "value",
    """long_prefill_token_threshold max_num_partial_prefills max_long_partial_prefills max_num_scheduled_tokens
    max_num_active_seqs prefill_schedule_interval scheduler_delay_factor preemption_mode num_lookahead_slots
    ngram_prompt_lookup_max ngram_prompt_lookup_min speculative_draft_tensor_parallel_size speculative_max_model_len
    speculative_disable_by_batch_size""",
)
_PARALLELISM = (
    hints("json", "eplb_config")
    | hints("words", "numa_bind_nodes numa_bind_cpus")
    | hints(
        "switch",
        """enable_eplb enable_dbo enable_ep_weight_filter disable_nccl_for_dp_synchronization dcp_q_replicate numa_bind
        enable_shm_tensor_arena enable_nccl_comm_suspend disable_frontend_multiprocessing""",
    )
    | hints(
        "value",
        """all2all_backend expert_placement_strategy ubatch_size dbo_decode_token_threshold dbo_prefill_token_threshold
        dcp_comm_backend dcp_kv_cache_interleave_size cp_kv_cache_interleave_size dp_sync_interval data_parallel_address
        data_parallel_rpc_port distributed_timeout_seconds cpu_distributed_timeout_seconds shm_tensor_arena_slots
        shm_tensor_arena_slot_mb renderer_num_workers tokenizer_pool_size""",
    )
)
_LOADING = (
    hints("json", "model_loader_extra_config")
    | hints("words", "ignore_patterns")
    | hints("switch", "use_tqdm_on_load allow_deprecated_quantization")
    | hints(
        "value",
        """safetensors_load_strategy safetensors_prefetch_num_threads safetensors_prefetch_block_size
        max_parallel_loading_workers pt_load_map_location""",
    )
)
# Video is never taken and no URL is ever fetched, so there is nothing for those settings to change or to restrict.
_MULTIMODAL = (
    hints("words", "allowed_media_domains")
    | hints("switch", "skip_mm_profiling disable_chunked_mm_input disable_mm_preprocessor_cache mm_device_do_normalize")
    | hints(
        "value",
        """mm_processor_cache_gb mm_processor_cache_type mm_shm_cache_max_object_size_mb mm_hasher_algorithm
        mm_encoder_tp_mode mm_encoder_attn_backend mm_tensor_ipc mm_ipc_gpu_memory_gb mm_processor_device
        video_pruning_rate video_pruning_method""",
    )
)
_OBSERVABILITY = (
    hints("json", "profiler_config logging_config custom_histogram_buckets watchdog_config")
    | hints("words", "collect_detailed_traces")
    | hints(
        "switch",
        """enable_log_outputs enable_log_deltas log_error_stack aggregate_engine_logging kv_cache_metrics
        cudagraph_metrics enable_mfu_metrics enable_layerwise_nvtx_tracing enable_logging_iteration_details
        enable_mm_processor_stats enable_server_load_tracking enable_offline_docs jit_monitor_verbose
        ray_workers_use_nsight fail_on_environ_validation""",
    )
    | hints(
        "value",
        """max_log_len log_config_file disable_access_log_for_endpoints kv_cache_metrics_sample
        show_hidden_metrics_for_version jit_monitor_mode output_tmp_dir""",
    )
)

_USE_RANKS = "raise --tensor-parallel-size, which also spans hosts"
_USUAL = {
    "block_size": usually(TOKENS_PER_BLOCK),
    "cpu_offload_gb": usually(0),
    "data_parallel_backend": usually("mp"),
    "decode_context_parallel_size": usually(1),  # it divides the cache among the same ranks
    "disable_custom_all_reduce": usually(True, False),
    "disable_fastapi_docs": usually(True),
    "disable_uvicorn_access_log": usually(True),
    "distributed_executor_backend": usually("mp", "uni"),
    "enable_chunked_prefill": usually(True),
    "enable_prompt_tokens_details": usually(True),
    "enable_request_id_headers": usually(True),
    "enable_sleep_mode": usually(True, False),
    "guided_decoding_backend": usually("auto", "guidance", "llguidance"),
    "lora_dtype": usually("auto"),
    "num_scheduler_steps": usually(1),
    "config_format": only("auto", "hf", or_hint=("mistral",)),
    "enable_reasoning": only(True, advice="--reasoning-parser none switches it off"),
    "enable_tokenizer_info_endpoint": only(True, advice="--api-key guards it"),
    "model_impl": only("auto", or_hint=("vllm", "transformers")),
    "pipeline_parallel_size": only(1, advice=_USE_RANKS),
    "prefill_context_parallel_size": only(1, advice=_USE_RANKS),
    "response_role": only("assistant"),
    "tokenizer_mode": only("auto", "hf", or_hint=("slow", "mistral"), advice="give the format as a --chat-template"),
}

_REFUSED_SWITCHES = {
    "omni": "it generates only text",
    "enable_metrics": "`tailrace serve` has /metrics, and a batch takes that server's address as its MODEL",
    "grpc": "use --grpc-port",
    "skip_tokenizer_init tokens_only": "prompts may be token ids all the same",
    "enable_force_include_usage": "set stream_options.include_usage in each request",
    "return_tokens_as_token_ids": "give it in each request",
    "trust_request_chat_template": "use --chat-template",
    "exclude_tools_when_tool_choice_none": "leave the tools out of such requests",
    "enable_ssl_refresh": "restart the server with the new certificate",
    "data_parallel_hybrid_lb data_parallel_external_lb data_parallel_multi_port_external_lb": (
        "start a server on each host, behind a load balancer"
    ),
    """disable_sliding_window calculate_kv_scales enable_prompt_embeds enable_mm_embeds interleave_mm_strings
    mm_encoder_only enable_return_routed_experts return_sampling_mask enable_per_request_metrics enable_elastic_ep
    enable_tower_connector_lora enable_mixed_moe_lora_format enable_moe_shared_loras enable_fault_tolerance
    guided_decoding_disable_any_whitespace guided_decoding_disable_additional_properties""": "",
}
_REFUSED_VALUES = {
    "allowed_local_media_path": "it reads no file that a request names, so send images as data: URLs",
    "hf_token": "set HF_TOKEN, or log in with `hf auth login`",
    "hf_config_path": "use --hf-overrides",
    "tokenizer_revision code_revision": "download that revision, and name its folder",
    "device_ids": "set CUDA_VISIBLE_DEVICES",
    "uds root_path middleware h11_max_header_count h11_max_incomplete_event_size": "put a proxy in front",
    "max_num_queued_reqs max_num_queued_tokens": "use --max-queued-requests",
    "data_parallel_rank data_parallel_start_rank data_parallel_size_local": "replicas span hosts with --nnodes",
    "tool_server": "the client runs the tools",
    "io_processor_plugin": "write a request processor or a formatter, and load it with --plugin",
    """scheduler_cls worker_cls worker_extension_cls logits_processor_pattern model_weights mm_encoder_attn_dtype
    fingerprint_mode fingerprint_value""": "",
}
_REFUSED_OBJECTS = {
    "kv_transfer_config": "use --kv-transfer-port and --kv-transfer-peer",
    "kv_events_config": "the cache's events are served at --grpc-port",
    "weight_transfer_config": "reload weights from a folder, with --server-dev-mode",
    "mm_processor_kwargs": "set them in the model's preprocessor_config.json",
    "quantization_config": "use --quantization",
    "reasoning_config": "use --reasoning-parser, or a parser of your own with --plugin",
    "default_mm_loras ec_transfer_config diffusion_config watermark_config model_class_overrides": "",
}
_REFUSED_LISTS = {"logits_processors kv_cache_dtype_skip_layers lora_target_modules": ""}


def _structured_outputs(config: Json, written: str) -> Meaning:
    meaning = Meaning()
    for key, value in config.items():
        if key in ("backend", "disable_fallback"):
            meaning.hints.append(f"{written}.{key}")
        elif key == "reasoning_parser" and value:
            meaning.defaults[key] = value
        elif value:
            raise ValueError(f"Tailrace does not support {key}")
    return meaning


def _media_io(config: Json, written: str) -> Meaning:
    if config.get("image"):
        raise ValueError("Tailrace does not support the options for images")
    return Meaning(hints=[written])


RULES: dict[str, Rule] = {
    **(_COMPILATION | _KERNELS | _MEMORY | _SCHEDULING | _PARALLELISM | _LOADING | _MULTIMODAL | _OBSERVABILITY),
    **_USUAL,
    **refused("switch", _REFUSED_SWITCHES),
    **refused("value", _REFUSED_VALUES),
    **refused("json", _REFUSED_OBJECTS),
    **refused("words", _REFUSED_LISTS),
    "media_io_kwargs": Rule("json", _media_io),
    "speculative_config": Rule("json", read_speculative_config),
    "structured_outputs_config": Rule("json", _structured_outputs),
    "enable_logprob": usually(True),  # FastDeploy's, whose flags are otherwise vLLM's
}
