"""Every field that a Triton `config.pbtxt` may hold. It is read as text, so no field has a number."""

from functools import cache
from typing import Any

from onnxparity.sides.serving.messages import classes_of, described

TYPES = "INVALID BOOL UINT8 UINT16 UINT32 UINT64 INT8 INT16 INT32 INT64 FP16 FP32 FP64 STRING BF16".split()  # noqa: SIM905

_ENUMS = {
    "DataType": " ".join(f"TYPE_{name}" for name in TYPES),
    "Format": "FORMAT_NONE FORMAT_NHWC FORMAT_NCHW",
    "BatchInputKind": """BATCH_ELEMENT_COUNT BATCH_ACCUMULATED_ELEMENT_COUNT BATCH_ACCUMULATED_ELEMENT_COUNT_WITH_ZERO
        BATCH_MAX_ELEMENT_COUNT_AS_SHAPE BATCH_ITEM_SHAPE BATCH_ITEM_SHAPE_FLATTEN""",
    "BatchOutputKind": "BATCH_SCATTER_WITH_INPUT_SHAPE",
    "ControlKind": "CONTROL_SEQUENCE_START CONTROL_SEQUENCE_READY CONTROL_SEQUENCE_END CONTROL_SEQUENCE_CORRID",
    "InstanceKind": "KIND_AUTO KIND_GPU KIND_CPU KIND_MODEL",
    "DeviceKind": "KIND_NVDLA",
    "Priority": "PRIORITY_DEFAULT PRIORITY_MAX PRIORITY_MIN",
    "TimeoutAction": "REJECT DELAY",
}

# A field with no type is a string. In text, a map is a list of messages that have a key and a value.
_MESSAGES = {
    "Config": """name platform backend runtime version_policy:Versions max_batch_size:int32 input:*Input output:*Output
        batch_input:*BatchInput batch_output:*BatchOutput optimization:Optimization dynamic_batching:|DynamicBatching
        sequence_batching:|SequenceBatching ensemble_scheduling:|Ensemble instance_group:*Instances
        default_model_filename cc_model_filenames:*Pair metric_tags:*Pair parameters:*Parameter model_warmup:*Warmup
        model_operations:Operations model_transaction_policy:Transactions model_repository_agents:Agents
        response_cache:Switch model_metrics:Metrics""",
    "Pair": "key value",
    "Switch": "enable:bool",
    "Named": "name parameters:*Pair",
    # Tensors
    "Input": """name data_type:DataType format:Format dims:*int64 reshape:Reshape is_shape_tensor:bool
        allow_ragged_batch:bool optional:bool is_non_linear_format_io:bool""",
    "Output": """name data_type:DataType dims:*int64 reshape:Reshape label_filename is_shape_tensor:bool
        is_non_linear_format_io:bool""",
    "Reshape": "shape:*int64",
    "BatchInput": "kind:BatchInputKind target_name:*string data_type:DataType source_input:*string",
    "BatchOutput": "kind:BatchOutputKind target_name:*string source_input:*string",
    # Scheduling
    "DynamicBatching": """preferred_batch_size:*int32 max_queue_delay_microseconds:uint64 preserve_ordering:bool
        priority_levels:uint64 default_priority_level:uint64 default_queue_policy:Queue
        priority_queue_policy:*PriorityQueue""",
    "PriorityQueue": "key:uint64 value:Queue",
    "Queue": """timeout_action:TimeoutAction default_timeout_microseconds:uint64 allow_timeout_override:bool
        max_queue_size:uint32""",
    "SequenceBatching": """direct:|Direct oldest:|Oldest max_sequence_idle_microseconds:uint64
        control_input:*ControlInput state:*State iterative_sequence:bool""",
    "Direct": "max_queue_delay_microseconds:uint64 minimum_slot_utilization:float",
    "Oldest": """max_candidate_sequences:int32 preferred_batch_size:*int32 max_queue_delay_microseconds:uint64
        preserve_ordering:bool""",
    "ControlInput": "name control:*Control",
    "Control": """kind:ControlKind int32_false_true:*int32 fp32_false_true:*float bool_false_true:*bool
        data_type:DataType""",
    "State": """input_name output_name data_type:DataType dims:*int64 initial_state:*InitialState
        use_same_buffer_for_input_output:bool use_growable_memory:bool""",
    "InitialState": "name data_type:DataType dims:*int64 zero_data:|bool data_file:|string",
    "Ensemble": "step:*Step max_inflight_requests:uint32",
    "Step": "model_name model_version:int64 input_map:*Pair output_map:*Pair model_namespace",
    # Instances and their optimization
    "Instances": """name kind:InstanceKind count:int32 rate_limiter:RateLimiter gpus:*int32 secondary_devices:*Device
        profile:*string passive:bool host_policy""",
    "RateLimiter": "resources:*Resource priority:uint32",
    "Resource": "name global:bool count:uint32",
    "Device": "kind:DeviceKind device_id:int64",
    "Optimization": """graph:Level priority:Priority cuda:Cuda execution_accelerators:Accelerators
        input_pinned_memory:Switch output_pinned_memory:Switch gather_kernel_buffer_threshold:uint32
        eager_batching:bool""",
    "Level": "level:int32",
    "Accelerators": "gpu_execution_accelerator:*Named cpu_execution_accelerator:*Named",
    "Cuda": "graphs:bool busy_wait_events:bool graph_spec:*CudaGraph output_copy_stream:bool",
    "CudaGraph": "batch_size:int32 input:*CudaInput graph_lower_bound:CudaBound",
    "CudaBound": "batch_size:int32 input:*CudaInput",
    "CudaInput": "key value:CudaShape",
    "CudaShape": "dim:*int64",
    # The rest
    "Versions": "latest:|Latest all:|All specific:|Specific",
    "Latest": "num_versions:uint32",
    "All": "",
    "Specific": "versions:*int64",
    "Parameter": "key value:ParameterValue",
    "ParameterValue": "string_value",
    "Warmup": "name batch_size:uint32 inputs:*WarmupInput count:uint32",
    "WarmupInput": "key value:WarmupTensor",
    "WarmupTensor": "data_type:DataType dims:*int64 zero_data:|bool random_data:|bool input_data_file:|string",
    "Operations": "op_library_filename:*string",
    "Transactions": "decoupled:bool",
    "Agents": "agents:*Named",
    "Metrics": "metric_control:*Metric",
    "Metric": "metric_identifier:MetricName histogram_options:Histogram",
    "MetricName": "family",
    "Histogram": "buckets:*double",
}


def _fields(text: str) -> dict[str, tuple[int, str]]:
    parts = (word.partition(":") for word in text.split())
    return {name: (number, kind or "string") for number, (name, _, kind) in enumerate(parts, 1)}


def names_in(kind: str) -> list[str]:
    """The fields of a message, or the values of an enum."""
    return list(_fields((_MESSAGES | _ENUMS).get(kind, "")))


@cache
def config_class() -> Any:
    messages = {name: _fields(text) for name, text in _MESSAGES.items()}
    return classes_of(described(messages, {name: text.split() for name, text in _ENUMS.items()}))("Config")
