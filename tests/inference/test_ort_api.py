"""All that a program can ask of onnxruntime's sessions, and what onnxcl does with it. A name may be a glob.

These fail when onnxruntime gains an option or a method. Decide what it means for a result, and list it.
"""

import inspect
import re
from enum import Enum, auto
from fnmatch import fnmatchcase
from pathlib import Path

import onnxruntime
import pytest
from onnxruntime.capi import onnxruntime_pybind11_state as native
from onnxruntime.capi.onnxruntime_inference_collection import InferenceSession as Original

from onnxcl.bridges.onnxruntime.binding import HostBinding
from onnxcl.bridges.onnxruntime.patch import DELEGATED, PatchedSession
from onnxcl.inference.ort_options import USUAL_CONFIG, WEIGHTS_FOLDER


class Treatment(Enum):
    HONOURED = auto()  # onnxcl does the same
    HANDED_OVER = auto()  # the model goes to onnxruntime, under the fallback policy
    DELEGATED = auto()  # it is not about the model, so onnxruntime's own code answers
    NO_EFFECT = auto()  # it steers onnxruntime's speed, memory, rounding, checks, logs or providers


def _table(**names: str) -> dict[str, Treatment]:
    return {name: Treatment[treatment] for treatment, listed in names.items() for name in listed.split()}


CONSTRUCTOR = _table(
    HONOURED="path_or_bytes sess_options",
    NO_EFFECT="providers provider_options disabled_optimizers enable_fallback read_config_from_model",
)
SESSION = _table(
    HONOURED="""
        run run_async run_with_iobinding run_with_ort_values run_with_ortvaluevector io_binding
        get_inputs get_outputs get_overridable_initializers get_modelmeta get_session_options
        get_providers get_provider_options get_input_epdevices get_input_memory_infos get_output_memory_infos
    """,
    HANDED_OVER="get_provider_graph_assignment_info",
    DELEGATED="""
        create_ortvalue_from_shape_and_type release_captured_graph set_ep_dynamic_options
        get_tuning_results set_tuning_results end_profiling get_profiling_start_time_ns
    """,
    NO_EFFECT="set_providers disable_fallback enable_fallback",
)
IO_BINDING = _table(
    HONOURED="""
        bind_cpu_input bind_input bind_ortvalue_input bind_output bind_ortvalue_output
        clear_binding_inputs clear_binding_outputs copy_outputs_to_cpu get_outputs get_outputs_as_ortvaluevector
    """,
    NO_EFFECT="synchronize_inputs synchronize_outputs",
)
SESSION_OPTIONS = _table(
    HONOURED="""
        add_initializer add_external_initializers add_external_initializers_from_files_in_memory
        add_free_dimension_override_by_denotation add_free_dimension_override_by_name add_session_config_entry
    """,
    HANDED_OVER="optimized_model_filepath register_custom_ops_library set_load_cancellation_flag",
    DELEGATED="get_session_config_entry has_providers",
    NO_EFFECT="""
        add_provider add_provider_for_devices set_provider_selection_policy set_provider_selection_policy_delegate
        set_ep_context_data_read_func clear_ep_context_data_read_func
        enable_cpu_mem_arena enable_mem_pattern enable_mem_reuse execution_mode execution_order
        graph_optimization_level inter_op_num_threads intra_op_num_threads use_per_session_threads
        use_deterministic_compute enable_profiling profile_file_prefix log_severity_level log_verbosity_level logid
    """,
)
RUN_OPTIONS = _table(
    HONOURED="add_active_adapter terminate",
    DELEGATED="get_run_config_entry",
    NO_EFFECT="add_run_config_entry only_execute_path_to_fetches log_severity_level log_verbosity_level logid",
)
MODULE = _table(
    HONOURED="InferenceSession IOBinding SessionOptions RunOptions LoraAdapter set_seed",
    DELEGATED="""
        AdapterFormat ExecutionMode ExecutionOrder GraphOptimizationLevel ModelCompiler ModelMetadata ModelPackage*
        NodeArg Ort[A-Z]* SessionIOBinding SparseTensor copy_tensors has_collective_ops print_debug_info
        get_all_providers get_available_providers get_build_info get_device get_ep_devices get_version_string
    """,
    NO_EFFECT="""
        create_and_register_allocator create_and_register_allocator_v2 set_global_thread_pool_sizes preload_dlls
        register_execution_provider_library unregister_execution_provider_library
        disable_telemetry_events enable_telemetry_events
        set_default_logger_callback set_default_logger_severity set_default_logger_verbosity
    """,
)

# The keys of add_session_config_entry and add_run_config_entry.
CONFIG = _table(
    HONOURED=WEIGHTS_FOLDER,
    HANDED_OVER=" ".join(USUAL_CONFIG),
    NO_EFFECT="""
        ep.context_embed_mode ep.context_file_path ep.context_model_external_initializers_file_name
        ep.context_source_model_path ep.cpu.qmoe_deferred_scale ep.cuda* ep.enable_weightless*
        memory.enable_memory_arena_shrinkage mlas.* optimization.constant_folding_max_output_size_in_bytes
        optimization.disable_specified_optimizers optimization.enable_cast_chain_elimination
        optimization.enable_gelu_approximation optimization.minimal_build_optimizations
        session.allow_released_opsets_only
        session.debug_layout_transformation session.disable_aot_function_inlining session.disable_cpu_ep_fallback
        session.disable_model_compile session.disable_prepacking session.dynamic_block_base
        session.enable_cpu_mem_arena session.enable_dq_matmulnbits_fusion session.enable_mem_pattern
        session.enable_profiling session.enable_saved_runtime_optimizations session.execution_mode
        session.external_data_loader.* session.fail_on_suboptimal_compiled_model session.force_spinning_stop
        session.function_expansion_*_limit session.graph_optimization* session.inter_op* session.intra_op*
        session.kernel_dispatch_policy session.layer_assignment_settings session.log_* session.max_shape_override
        session.moe.offload.* session.*moe_expert_* session.name_based_layer_assignment
        session.node_partition_config_file session.optimized_model_* session.prepack.enable_parallel session.*qdq*
        session.record_ep_graph_assignment_info session.resource_cuda_partitioning_settings
        session.save_external_prepacked_constant_initializers session.save_model_format session.set_denormal_as_zero
        session.strict_shape_type_inference session.strict_workspace_verification session.use_deterministic_compute
        session.use_device_allocator_for_initializers session.use_env_allocators
        session.use_external_initializer_file_buffers_directly session.use_*ort_model*
        session.use_per_session_threads session.x64quantprecision
    """,
)


def unlisted(names, table):
    return sorted(name for name in names if not any(fnmatchcase(name, pattern) for pattern in table))


def public(owner):
    return {name for name in dir(owner) if not name.startswith("_")}


def parameters(function):
    return [(x.name, x.default) for x in inspect.signature(function).parameters.values() if x.kind != x.VAR_KEYWORD]


@pytest.mark.parametrize(
    ("theirs", "table"),
    [
        (Original, SESSION),
        (onnxruntime.IOBinding, IO_BINDING),
        (onnxruntime.SessionOptions, SESSION_OPTIONS),
        (onnxruntime.RunOptions, RUN_OPTIONS),
    ],
)
def test_every_method_and_option_has_a_treatment(theirs, table):
    assert unlisted(public(theirs), table) == []


def test_every_function_and_class_has_a_treatment():
    assert unlisted([x for x in public(onnxruntime) if callable(getattr(onnxruntime, x))], MODULE) == []


def test_every_keyword_of_the_constructor_has_a_treatment():
    keywords = re.findall(r"""kwargs(?:\.\w+\(|\[)["'](\w+)""", inspect.getsource(Original))
    assert {*keywords, *(name for name, _ in parameters(Original))} == set(CONSTRUCTOR)


def test_every_config_key_has_a_treatment():
    """Python has no list of them, so this takes those that stand as strings in onnxruntime's library."""
    key = rb"\0((?:session|run|ep|optimization|memory|mlas)\.[a-z0-9_.]+)(?=\0)"
    keys = {found.decode() for found in re.findall(key, Path(native.__file__).read_bytes())}
    cut_short = {key for key in keys if WEIGHTS_FOLDER.startswith(key)}  # by the C++ compiler
    assert "session.load_model_format" in keys and unlisted(keys - cut_short, CONFIG) == []


@pytest.mark.parametrize(
    ("theirs", "ours", "table"),
    [(Original, PatchedSession, SESSION), (onnxruntime.IOBinding, HostBinding, IO_BINDING)],
)
def test_our_methods_take_what_onnxruntimes_take(theirs, ours, table):
    for name in public(theirs):
        if table[name] in (Treatment.HONOURED, Treatment.NO_EFFECT):
            assert parameters(getattr(ours, name)) == parameters(getattr(theirs, name)), name


def test_the_patch_treats_each_method_as_listed():
    assert {name for name in vars(PatchedSession) if not name.startswith("_")} == set(SESSION)
    assert set(DELEGATED) == {name for name, treatment in SESSION.items() if treatment is Treatment.DELEGATED}
