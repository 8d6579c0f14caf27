"""The table of all that Firesteel changes in torch. `patching.py` puts it into effect."""

from enum import Enum, auto
from typing import NamedTuple

from firesteel.compat.releases import OLDEST, RELEASE, Feature


class Scope(Enum):
    """When a row is in effect. Outside it, and in every other thread, torch is as it was."""

    PROCESS = auto()  # from the backend's import on, for frames whose backend is ours
    RUN = auto()  # in a program under `firesteel run` or `minify`, or after `firesteel.enable`
    COMPARE = auto()  # in a program under `firesteel compare`
    CAPTURE = auto()  # while Dynamo captures one of our frames
    BREAKS = auto()  # the same, for breaks that are worth the whole frame under `fullgraph`
    OPTIONAL_BREAKS = auto()  # the same, unless `fullgraph` forbids a break
    HANDLERS = auto()  # while Dynamo captures one of our frames
    OBSERVING = auto()  # the first attempt at a frame
    BLOCKS = auto()  # the same, for our own compiler
    RECORDING = auto()  # while Dynamo traces the first call of a repeated block
    SIZES = auto()  # the first attempt at a frame that the cache could keep
    WITNESS = auto()  # the same
    STATIC_RETRY = auto()
    BREAKING_RETRY = auto()
    AUTOGRAD = auto()  # while a graph is traced for any backend that we contain
    OWN_AUTOGRAD = auto()  # the same, for our own compiler
    FOREIGN_AUTOGRAD = auto()  # the same, for another
    CACHING = auto()  # while a graph is traced that the cache could keep


_FEATURES = {
    **dict.fromkeys((Scope.BLOCKS, Scope.RECORDING), Feature.BLOCKS),
    **dict.fromkeys((Scope.SIZES, Scope.WITNESS, Scope.CACHING), Feature.WARM_START),
}


class Patch(NamedTuple):
    """`target` ends in the parameters that it must have: `[x]` is in some versions only, `a|b` has
    either name, and `...` is any more. `wrapper`, in this package, takes the original first. It is
    named and not imported, so that one which cannot load costs only its own row."""

    scope: Scope
    wrapper: str
    target: str
    why: str
    upstream: int | None = None  # the report at github.com/pytorch/pytorch/issues
    since: tuple[int, int] = OLDEST  # the versions of torch that need it
    until: tuple[int, int] | None = None
    adds: bool = False  # The target is missing, and `wrapper` is that method itself.

    @property
    def name(self) -> str:
        return self.target.partition("(")[0]

    @property
    def is_needed(self) -> bool:
        is_on = self.scope not in _FEATURES or _FEATURES[self.scope].is_on
        return is_on and self.since <= RELEASE <= (self.until or RELEASE)


_CONVERTER = "torch._dynamo.convert_frame:"
_TRANSLATOR = "torch._dynamo.symbolic_convert:InstructionTranslatorBase"
_VARIABLES = "torch._dynamo.variables:"
_BUILDER = "torch._dynamo.variables.builder:VariableBuilder"
_FUNCTIONS = "torch._dynamo.variables.functions:"
_CREATE_PROXY = "torch._dynamo.output_graph:OutputGraph.create_proxy(self, *args, **kwargs)"
_EFFECTS = "torch._dynamo.side_effects:SideEffects"
_STORE_ATTR = f"{_EFFECTS}.store_attr(self, item, name, value, ...)"
_WRITE_BACK = f"{_EFFECTS}.codegen_update_mutated(self, cg, ...)"
_ANY_CALL = f"{_TRANSLATOR}.call_function(self, fn, args, kwargs)"
_WRAP = "torch._dynamo.eval_frame:_TorchDynamoContext.__call__(self, fn)"
_CALL = "(self, tx, args, kwargs)"
# The classes that hold these methods of sets and lists.
if RELEASE >= (2, 15):
    _SET, _LIST = "torch._dynamo.variables.sets:BaseSetVariable", f"{_VARIABLES}VariableTracker"
else:
    _SET, _LIST = f"{_VARIABLES}SetVariable", f"{_VARIABLES}ListVariable"
if RELEASE >= (2, 7):
    _REASONS, _LIMIT = "get_and_maybe_log_recompilation_reasons", "exceeds_recompile_limit"
else:
    _REASONS, _LIMIT = "get_and_maybe_log_recompilation_reason", "exceeds_cache_size_limit"
_AOT = "torch._functorch._aot_autograd"

# fmt: off
PATCHES = (
    Patch(Scope.PROCESS, "contain.frame:FrameHook",
          f"{_CONVERTER}CatchErrorsWrapper.__call__(self, frame, cache_entry, frame_state)",
          "A fault in Dynamo would end the job. Every patch on capture is reached from here."),
    Patch(Scope.PROCESS, "contain.threads:overlook_other_compiles",
          _WRAP,
          "A call raises an error if another thread is compiling just then.", until=(2, 12)),
    Patch(Scope.PROCESS, "api.methods:keep_parts",
          _WRAP,
          "A compiled method has no __func__, which a scheduler of learning rates asks for."),
    Patch(Scope.PROCESS, "api.methods:truth_of_original",
          "torch._dynamo.eval_frame:OptimizedModule.__bool__(self)",
          "`model or other` raises an error for a compiled model, as in sd-scripts' text encoders.",
          since=(2, 10), until=(2, 15), adds=True),
    Patch(Scope.PROCESS, "contain.generators:spare_pythons_generator",
          "random:setstate(state)",
          "Dynamo's C++ code rewinds Python's generator, which other threads may have drawn from.",
          since=(2, 12)),
    Patch(Scope.PROCESS, "contain.generators:TraceWithoutRewinding",
          f"{_CONVERTER}trace_frame(code, ...)",
          "The generators are rewound after tracing, whoever drew from them meanwhile.",
          since=(2, 9)),
    Patch(Scope.CAPTURE, "contain.generators:preserve_without_rewinding",
          f"{_CONVERTER}preserve_global_state(fn)",
          "The same, where each frame has a tracing function of its own.", until=(2, 8)),
    Patch(Scope.RUN, "launch.redirect:redirected",
          "torch:compile(model, ...)",
          "An unchanged program asks for Inductor.", since=(2, 0)),
    Patch(Scope.COMPARE, "compare.watcher:watch_calls",
          _WRAP,
          "Whole calls must be seen, however the program has come to compile a function."),
    Patch(Scope.CAPTURE, "semantics.dynamo_fixes:round_to_digits",
          "torch:SymInt.__round__(self, ndigits)",
          "round() of a symbolic size ignores the digits.", upstream=198064, until=(2, 15)),
    Patch(Scope.CAPTURE, "semantics.dynamo_fixes:floor_exact_quotient",
          "torch:SymInt.__floordiv__(self, other)",
          "The rounded quotient is floored, which makes 10 of 1 // 0.1. Python makes 9."),
    Patch(Scope.CAPTURE, "semantics.dynamo_fixes:floor_exact_quotient",
          "torch:SymFloat.__floordiv__(self, other)",
          "The rounded quotient is floored, which makes 10 of 1 // 0.1. Python makes 9."),
    Patch(Scope.CAPTURE, "semantics.dynamo_fixes:forget_overwritten_value",
          "torch._subclasses.fake_tensor:SymNumberMemoDescriptor.__get__(self, obj, objtype)",
          "A 0-d float64 input keeps its old value after a write, and the write is dropped.",
          since=(2, 7), until=(2, 13)),
    Patch(Scope.CAPTURE, "semantics.dynamo_fixes:skip_ddp_splitter",
          "torch._dynamo.utils:get_optimize_ddp_mode()",
          "torch's splitter for DDP fails on some graphs. We cut at the buckets ourselves.",
          upstream=134182, since=(2, 7)),
    Patch(Scope.CAPTURE, "semantics.dynamo_fixes:guard_global_hooks",
          f"{_VARIABLES}UnspecializedNNModuleVariable.call_function{_CALL}",
          "A hook for all modules that is added after the first call is not noticed."),
    Patch(Scope.CAPTURE, "semantics.dynamo_fixes:guard_method",
          f"{_VARIABLES}UserDefinedObjectVariable.get_source_by_walking_mro(self, [tx, ]name)",
          "A method that is replaced on its class is not noticed.", since=(2, 9), until=(2, 15)),
    Patch(Scope.CAPTURE, "semantics.older_dynamo:guard_found_method",
          f"{_VARIABLES}UserDefinedObjectVariable.var_getattr(self, tx, name)",
          "The same, where no path to the class is made.", until=(2, 8)),
    Patch(Scope.CAPTURE, "semantics.older_dynamo:reach_methods_owner",
          f"{_VARIABLES}UserDefinedObjectVariable.var_getattr(self, tx, name)",
          "The object behind a method that another holds is not guarded, and its weights break "
          "the graph.", until=(2, 7)),
    Patch(Scope.CAPTURE, "semantics.older_dynamo:guard_forward",
          f"{_VARIABLES}UnspecializedNNModuleVariable.call_function{_CALL}",
          "A module's forward that is replaced on its class is not noticed.", until=(2, 8)),
    Patch(Scope.CAPTURE, "semantics.older_dynamo:guard_tensors_in_dicts",
          "torch._dynamo.guards:GuardBuilder.get_guard_manager_from_source(self, source)",
          "A weight whose .data is replaced is still taken to have its old type and layout.",
          until=(2, 6)),
    Patch(Scope.CAPTURE, "semantics.older_dynamo:guard_tensors_of_all_keys",
          "torch._dynamo.guards:"
          "GuardBuilder.guard_on_dict_keys_and_ignore_order(self, example_value, guard)",
          "The same, where the dict's keys are guarded first.", until=(2, 6)),
    Patch(Scope.CAPTURE, "semantics.older_dynamo:divide_in_floats",
          "torch._subclasses.fake_tensor:get_fast_op_impls()",
          "With symbolic sizes, the quotient of integers is taken for an integer.", until=(2, 9)),
    Patch(Scope.CAPTURE, "semantics.older_dynamo:guard_order_of_copy",
          f"{_VARIABLES}ConstDictVariable.call_method(self, tx, name, args, kwargs)",
          "The copy of a module's own dict gets the order that it was traced with.", until=(2, 6)),
    Patch(Scope.CAPTURE, "semantics.older_dynamo:import_no_test_tools",
          "torch._dynamo.variables.user_defined:is_forbidden_context_manager(ctx)",
          "It imports torch's test tools, which seed the global generator.", until=(2, 6)),
    Patch(Scope.CAPTURE, "semantics.older_dynamo:raise_for_missing_name",
          f"{_VARIABLES}PythonModuleVariable.var_getattr(self, tx, name)",
          "A library cannot try a name that only a newer torch has.", until=(2, 7)),
    Patch(Scope.CAPTURE, "capture.flat_guards:flatten_guards",
          "torch._dynamo.guards:CheckFunctionManager.build_guards(self, sorted_guards, ...)",
          "The tree of guards on a model's modules costs milliseconds at each call.",
          since=Feature.FLAT_GUARDS.since),
    Patch(Scope.CAPTURE, "capture.weight_guards:guard_loosely",
          f"{_BUILDER}.install_guards(self, *guards)",
          "Even without gradients, a weight that no longer requires one costs a compile."),
    Patch(Scope.CAPTURE, "capture.weight_guards:pin_if_asked",
          f"{_VARIABLES}TensorVariable.method_attr_requires_grad(self, tx)",
          "The answer becomes a constant, which that looser guard does not cover."),
    Patch(Scope.CAPTURE, "capture.weight_guards:pin_if_asked",
          f"{_VARIABLES}TensorVariable.method_requires_grad_(self, [tx, ]requires_grad)",
          "The same, for a call that changed nothing when it was traced."),
    Patch(Scope.CAPTURE, "capture.weight_guards:pin_if_set",
          f"{_VARIABLES}TensorVariable.call_method(self, tx, name, args, kwargs)",
          "That method is called through a table, which holds the original.", since=(2, 14)),
    Patch(Scope.CAPTURE, "semantics.dynamo_fixes:keep_maxlen",
          f"{_BUILDER}._wrap(self, value)",
          "A deque from outside grows beyond its maxlen.", until=(2, 15)),
    Patch(Scope.CAPTURE, "semantics.dynamo_fixes:respell_format",
          f"{_VARIABLES}BuiltinVariable.call_function{_CALL}",
          "format(value, spec) is taken for str(value).format(spec)."),
    Patch(Scope.CAPTURE, "semantics.dynamo_fixes:format_symbolic_field",
          f"{_TRANSLATOR}._format_value(self, fmt_spec, flags)",
          "An f-string formats a symbolic number's text, or gives the number itself.",
          upstream=129882),
    Patch(Scope.CAPTURE, "semantics.dynamo_fixes:infer_fill_type",
          f"{_VARIABLES}TorchInGraphFunctionVariable.call_function{_CALL}",
          "torch.full gives floats, whatever the type of the 0-d tensor that is its value.",
          until=(2, 15)),
    Patch(Scope.CAPTURE, "semantics.dynamo_fixes:respell_trivial_dropout",
          _CREATE_PROXY,
          "Dropout copies where nothing is dropped, and draws numbers where everything is.",
          upstream=115249),
    Patch(Scope.CAPTURE, "capture.linspace:keep_steps_symbolic",
          _CREATE_PROXY,
          "linspace fixes a symbolic number of steps, which costs a compile for each size."),
    Patch(Scope.CAPTURE, "semantics.dynamo_fixes:choose_among_mixed_numbers",
          f"{_VARIABLES}BuiltinVariable._call_min_max_binary(self, tx, a, b)",
          "min() and max() of an integer and a float give a float, if either is symbolic."),
    Patch(Scope.CAPTURE, "semantics.dynamo_fixes:compare_every_item",
          "torch._dynamo.variables.lists:iter_contains(items, search, tx, ...)",
          "A constant is sought only among constants, so `8 in x.shape` misses a symbolic size."),
    Patch(Scope.CAPTURE, "semantics.containers:order_sets_by_hash",
          f"{_SET}.unpack_var_sequence(self, tx)",
          "A set is unpacked in the order of insertion.", since=(2, 12)),
    Patch(Scope.CAPTURE, "semantics.containers:order_sets_by_hash",
          f"{_VARIABLES}ConstDictVariable.unpack_var_sequence(self, tx)",
          "The same, where a set is a kind of dict.", until=(2, 11)),
    Patch(Scope.CAPTURE, "semantics.containers:order_sets_by_hash",
          f"{_SET}.tp_iter_impl(self, tx)",
          "A set is iterated in the order of insertion.", since=(2, 13)),
    Patch(Scope.CAPTURE, "semantics.containers:extend_as_by_iterating",
          f"{_LIST}.call_method(self, tx, name, args, kwargs)",
          "A list is extended by a set in the order of insertion, and by a dict without a guard.",
          since=(2, 13)),
    Patch(Scope.CAPTURE, "semantics.containers:extend_as_by_iterating",
          f"{_VARIABLES}BaseListVariable.list_extend{_CALL}",
          "The same, for +=.", since=(2, 15)),
    Patch(Scope.CAPTURE, "semantics.containers:guard_keys_at_methods",
          _ANY_CALL,
          "copy, extend, fromkeys and get keep the keys that they were traced with.",
          since=(2, 13)),
    Patch(Scope.CAPTURE, "semantics.containers:guard_keys_at_builtins",
          f"{_VARIABLES}BuiltinVariable.call_function{_CALL}",
          "The same, for | and repr.", since=(2, 11)),
    Patch(Scope.CAPTURE, "semantics.containers:guard_order_on_entry",
          f"{_BUILDER}._wrap(self, value)",
          "A view of keys, and in torch 2.6 a dict, keeps the order that it was traced with."),
    Patch(Scope.CAPTURE, "semantics.containers:make_starred_target_a_list",
          f"{_TRANSLATOR}.update_block_stack(self, inst)",
          "In `first, *rest = items`, rest is a tuple.", until=(2, 12)),
    Patch(Scope.CAPTURE, "semantics.containers:compare_types_of_sequences",
          "torch._dynamo.variables.lists:BaseListVariable.call_method"
          "(self, tx, name, args, kwargs)",
          "A list equals a tuple or a size that has its items.", since=(2, 7), until=(2, 12)),
    Patch(Scope.CAPTURE, "semantics.legacy_constructors:name_the_size",
          f"{_VARIABLES}UserDefinedClassVariable.call_function{_CALL}",
          "torch.Tensor(x.shape) takes the sizes for its elements."),
    Patch(Scope.CAPTURE, "semantics.legacy_constructors:keep_long_integers",
          _CREATE_PROXY,
          "A symbolic integer among the data of a new tensor is cut to 32 bits."),
    Patch(Scope.CAPTURE, "semantics.outside_objects:guard_any_alias",
          "torch._dynamo.variables.builder:make_dupe_guard(obj_source, dupe_source)",
          "A global and a local that were one object once are taken to be so for ever."),
    Patch(Scope.CAPTURE, "semantics.outside_objects:guard_written_objects_apart",
          _WRITE_BACK,
          "A write is not seen through another name that has come to mean the same object."),
    Patch(Scope.CAPTURE, "semantics.outside_objects:guard_reordering",
          _WRITE_BACK,
          "A move_to_end between two calls is not noticed.", since=(2, 8)),
    Patch(Scope.CAPTURE, "semantics.outside_objects:guard_reordering",
          f"{_EFFECTS}.prune_dead_object_new(self, tx)",
          "The same, where a frame with no writes skips that step.", since=(2, 7), until=(2, 7)),
    Patch(Scope.CAPTURE, "semantics.outside_objects:guard_key_order",
          f"{_VARIABLES}ConstDictVariable.install_dict_keys_match_guard(self, ...)",
          "A dict that is copied or written to gets the order that it had when it was traced.",
          since=(2, 7)),
    Patch(Scope.CAPTURE, "semantics.outside_objects:guard_constant_dict",
          f"{_VARIABLES}ConstDictVariable.as_python_constant(self)",
          "The truth or the text of a dict does not change when the dict gains a key.",
          since=(2, 7)),
    Patch(Scope.CAPTURE, "semantics.outside_objects:guard_missing_key",
          f"{_VARIABLES}ConstDictVariable.getitem_const_raise_exception_if_absent(self, tx, arg)",
          "A key that once raised KeyError is taken to be missing for ever.",
          since=(2, 7), until=(2, 15)),
    Patch(Scope.CAPTURE, "semantics.outside_objects:write_back_whole",
          f"{_EFFECTS}.mutation(self, var)",
          "move_to_end and a set's -= are lost, and pop drops keys that were added since tracing."),
    Patch(Scope.CAPTURE, "semantics.outside_objects:guard_empty_dicts_attributes",
          "torch._dynamo.guards:GuardBuilder.requires_key_order_guarding(self, source)",
          "No attribute of a subclass of dict is guarded while it has no keys.",
          since=(2, 7)),
    Patch(Scope.CAPTURE, "semantics.outside_objects:guard_attribute_names",
          "torch._dynamo.variables.dicts:SideEffectsProxyDict.__iter__(self)",
          "A copy of an object lacks the attributes that were added since tracing.", since=(2, 12)),
    Patch(Scope.CAPTURE, "semantics.outside_objects:guard_class_attribute",
          f"{_VARIABLES}UserDefinedClassVariable.var_getattr(self, tx, name)",
          "A number, a text or a list on a class keeps the value that it had when it was traced.",
          until=(2, 11)),
    Patch(Scope.CAPTURE, "semantics.outside_objects:guard_deletion",
          _STORE_ATTR,
          "del raises no error for an attribute that is not there."),
    Patch(Scope.CAPTURE, "semantics.closures:reach_closure",
          f"{_VARIABLES}UserFunctionVariable.bind_args(self, parent, args, kwargs)",
          "A method of a new context manager, and its like, work on a copy of their closure. "
          "Nothing checks that two functions still share a cell."),
    Patch(Scope.CAPTURE, "semantics.closures:guard_written_cells",
          "torch._dynamo.output_graph:OutputGraph.handle_aliases_for_stolen_lists(self, tx, ...)",
          "A write to a nonlocal reaches the functions that shared it when it was traced."),
    Patch(Scope.CAPTURE, "semantics.random_numbers:leave_generator_opaque",
          "torch._dynamo.variables.misc:RandomVariable.is_supported_random_obj(val)",
          "A random.Random gives the same numbers at every call."),
    Patch(Scope.CAPTURE, "contain.frame:skip_unless_sequential",
          "torch._dynamo.trace_rules:check(obj, is_inlined_call[, frame])",
          "No graph starts in torch's own code, although an nn.Sequential can be a whole model."),
    Patch(Scope.CAPTURE, "capture.effects:start_unwritten",
          "torch._subclasses.meta_utils:MetaConverter.meta_tensor(self, t, ...)",
          "The fake of a tensor that lies inside a larger storage looks as if it was written to."),
    Patch(Scope.CAPTURE, "capture.speedups:fake_directly",
          "torch._subclasses.fake_tensor:"
          "FakeTensorConverter.from_real_tensor(self, fake_mode, t, ...)",
          "The fake of a plain weight, which is made twice, takes as long as that of any view.",
          since=(2, 10)),
    Patch(Scope.CAPTURE, "capture.speedups:bypass_cache_if_symbolic",
          "torch._subclasses.fake_tensor:"
          "FakeTensorMode._cached_dispatch_impl(self, func, types, args, kwargs)",
          "With symbolic sizes, an entry in the cache of fakes costs more than it saves.",
          since=(2, 8)),
    Patch(Scope.CAPTURE, "capture.speedups:remember_answer",
          "sympy:Expr.is_number(self)",
          "Each use of a symbolic size walks its expression, to see if it is a plain number."),
    Patch(Scope.CAPTURE, "capture.speedups:name_only_if_logged",
          "torch._dynamo.symbolic_convert:get_funcname(filename, lineno)",
          "To name a function in a log line its whole file is tokenized, even with logs off.",
          since=(2, 11)),
    Patch(Scope.CAPTURE, "semantics.overrides:leave_first_call_unwatched",
          f"{_AOT}.runtime_wrappers:_FirstInvocationContext.__init__(self)",
          "A check of custom ops watches every op of a first call, and refuses any subclass.",
          since=(2, 11)),
    Patch(Scope.BREAKS, "semantics.graph_breaks:at_custom_gradients",
          f"{_VARIABLES}AutogradFunctionVariable.call_apply{_CALL}",
          "An autograd.Function loses its own rules under a transform, and gets zeros for None.",
          upstream=192985),
    Patch(Scope.BREAKS, "semantics.random_numbers:at_draws",
          "torch._dynamo.variables.user_defined:call_random_fn(tx, fn, args, kwargs, ...)",
          "A random float is traced as a float32 tensor, and passed as a float64 one."),
    Patch(Scope.BREAKS, "semantics.random_numbers:at_new_generators",
          f"torch._dynamo.variables.misc:RandomClassVariable.call_function{_CALL}",
          "A new random.Random is seeded once, when it is traced."),
    Patch(Scope.BREAKS, "semantics.graph_breaks:at_setters",
          f"{_VARIABLES}TorchInGraphFunctionVariable.call_function{_CALL}",
          "set_default_dtype and its kin take effect when they are traced, and not when they run."),
    Patch(Scope.BREAKS, "semantics.graph_breaks:at_empty_with_out",
          f"{_VARIABLES}TorchInGraphFunctionVariable.call_function{_CALL}",
          "torch.empty(size, out=x) leaves x at its old size.", since=(2, 8), until=(2, 12)),
    Patch(Scope.BREAKS, "semantics.graph_breaks:at_backend_flags",
          _STORE_ATTR,
          "A flag of torch.backends is set only after the ops that it is meant for."),
    Patch(Scope.OPTIONAL_BREAKS, "semantics.graph_breaks:at_container_methods",
          _ANY_CALL,
          "A set pops another element than Python's, a copy loses its maxlen or its type, and a "
          "subclass of set is made empty."),
    Patch(Scope.OPTIONAL_BREAKS, "semantics.graph_breaks:at_container_operators",
          f"{_VARIABLES}BuiltinVariable.call_function{_CALL}",
          "Arithmetic loses a deque's maxlen or identity, and a subclass's type or items."),
    Patch(Scope.BREAKS, "semantics.graph_breaks:at_copies",
          f"{_VARIABLES}UserFunctionVariable.bind_args(self, parent, args, kwargs)",
          "A copy has only its original's __dict__: no items, no slots, and no state of its own.",
          since=(2, 12), until=(2, 15)),
    Patch(Scope.OPTIONAL_BREAKS, "semantics.graph_breaks:at_class_attributes",
          _STORE_ATTR,
          "An instance still reads the old value of an attribute that was set on its class.",
          since=(2, 13)),
    Patch(Scope.OPTIONAL_BREAKS, "semantics.graph_breaks:at_function_attributes",
          f"{_TRANSLATOR}._load_attr(self, attr|inst)",
          "An inner function raises AttributeError for __closure__, __call__ and their kin."),
    Patch(Scope.OPTIONAL_BREAKS, "semantics.graph_breaks:at_function_lookups",
          _ANY_CALL,
          "hasattr and getattr do not find __call__ and its kin on an inner function."),
    Patch(Scope.OPTIONAL_BREAKS, "semantics.graph_breaks:at_escaping_generators",
          f"{_FUNCTIONS}LocalGeneratorObjectVariable.reconstruct(self, codegen)",
          "A generator that outlives the graph is run to its end, and replaced by its items.",
          since=(2, 7)),
    Patch(Scope.OPTIONAL_BREAKS, "semantics.graph_breaks:at_returned_generators",
          "torch._dynamo.symbolic_convert:"
          "InstructionTranslator.replace_tos_if_return_is_generator(self)",
          "A generator that is returned is run to its end, and replaced by its items.",
          since=(2, 7)),
    Patch(Scope.OPTIONAL_BREAKS, "semantics.older_dynamo:at_lazy_objects",
          _ANY_CALL,
          "A generator is run to its end at once, and a new defaultdict comes out as a dict.",
          until=(2, 7)),
    Patch(Scope.BREAKS, "semantics.legacy_constructors:at_converted_data",
          f"{_VARIABLES}UserDefinedClassVariable.call_function{_CALL}",
          "torch.Tensor keeps an array's type, and stacks tensors that it should read as numbers."),
    Patch(Scope.HANDLERS, "semantics.handlers:Handlers.at_op",
          _CREATE_PROXY,
          "An error that a compiled graph raises passes by the except clauses around its ops."),
    Patch(Scope.OPTIONAL_BREAKS, "semantics.graph_breaks:at_padded_encoders",
          f"{_VARIABLES}UnspecializedNNModuleVariable.call_function{_CALL}",
          "Traced, nn.TransformerEncoder does not give zeros for padding in inference."),
    Patch(Scope.OPTIONAL_BREAKS, "semantics.graph_breaks:at_numpy_scalars",
          f"{_VARIABLES}BuiltinVariable._handle_insert_op_in_graph{_CALL}",
          "A NumPy scalar becomes a tensor, whose type counts for more than a number's."),
    Patch(Scope.BREAKING_RETRY, "semantics.graph_breaks:at_failing_calls",
          _ANY_CALL,
          "A call that cannot be traced costs its whole frame."),
    Patch(Scope.OBSERVING, "capture.observer:Observer.run_node",
          "torch._dynamo.utils:run_node(tracer, node, args, kwargs, nnmodule)",
          "An op's error on fake tensors does not say whether eager mode would raise too."),
    Patch(Scope.OBSERVING, "capture.observer:Observer.log_graph_break",
          f"{_TRANSLATOR}.log_graph_break(self, code_options, reason, exc|user_stack)",
          "Graph breaks go only to a log, and the report lists them.", since=(2, 10)),
    Patch(Scope.OBSERVING, "capture.observer:Observer.log_graph_break",
          "torch._dynamo.symbolic_convert:log_graph_break(code_options, reason, ...)",
          "The same, where that is no method.", until=(2, 9)),
    Patch(Scope.OBSERVING, "capture.observer:Observer.failed_guards",
          f"{_CONVERTER}{_REASONS}(cache_entry|cache_entries, ...)",
          "The guard behind a recompile goes only to a log, and the report names it."),
    Patch(Scope.OBSERVING, "capture.observer:Observer.exceeds_limit",
          f"{_CONVERTER}{_LIMIT}(cache_size, compile_id)",
          "Recompiles and their limit go only to a log, and the report lists them."),
    Patch(Scope.BLOCKS, "capture.blocks.reuse:Reuse.call_module",
          f"{_VARIABLES}UnspecializedNNModuleVariable.call_function{_CALL}",
          "Each of a model's equal blocks is traced anew."),
    Patch(Scope.BLOCKS, "capture.blocks.reuse:Reuse.call_method",
          f"{_VARIABLES}UserMethodVariable.call_function{_CALL}",
          "The same, where forward is called by name."),
    Patch(Scope.BLOCKS, "capture.blocks.reuse:Reuse.call_checkpoint",
          "torch._dynamo.variables.higher_order_ops:"
          f"CheckpointHigherOrderVariable._call_function{_CALL}",
          "The same, where each is checkpointed."),
    Patch(Scope.RECORDING, "capture.blocks.recording:Recording.inline",
          "torch._dynamo.symbolic_convert:InliningInstructionTranslator.inline_call_(self)",
          "No guard says which lists a block looks into, or that a number is only an index."),
    Patch(Scope.RECORDING, "capture.blocks.recording:Recording.has_pending",
          f"{_EFFECTS}.has_pending_mutation_of_attr(self, item, name, ...)",
          "No guard says that the trace has left an attribute as it was."),
    Patch(Scope.RECORDING, "capture.blocks.recording:Recording.load_attr",
          f"{_EFFECTS}.load_attr(self, item, name, ...)",
          "No guard says what a block reads of the attributes that the trace has set."),
    Patch(Scope.RECORDING, "capture.blocks.recording:Recording.store_attr",
          _STORE_ATTR,
          "What a block writes to its cache must be written again for each instance."),
    Patch(Scope.RECORDING, "capture.blocks.recording:Recording.mutation",
          f"{_EFFECTS}.mutation(self, var)",
          "A block that changes an outside container cannot stand for another."),
    Patch(Scope.RECORDING, "capture.blocks.recording:Recording.wrap",
          f"{_BUILDER}._wrap(self, value)",
          "A layer's number is guarded, although it may only choose the layer's part of a cache."),
    Patch(Scope.RECORDING, "capture.blocks.recording:Recording.wrap_symfloat",
          f"{_BUILDER}.wrap_symfloat(self, value)",
          "Under dynamic=True each layer's eps is an input, so no two layers are alike."),
    Patch(Scope.SIZES, "cache.frames.sizes:SizeMemory.update",
          "torch._dynamo.pgo:update_automatic_dynamic(tx, name, entry, ...)",
          "Which sizes have changed is forgotten when the process ends."),
    Patch(Scope.WITNESS, "cache.frames.witness:Witness.begin",
          "torch._dynamo.output_graph:OutputGraph.__init__(self, ...)",
          "What Dynamo has found out about a frame is gone by the time that it returns."),
    Patch(Scope.WITNESS, "cache.frames.witness:Witness.build_guards",
          "torch._dynamo.guards:CheckFunctionManager.compile_check_fn(self, builder, ...)",
          "So is its list of guards."),
    Patch(Scope.WITNESS, "cache.frames.witness:Witness.resume",
          "torch._dynamo.resume_execution:ContinueExecutionCache.lookup(cls, code, ...)",
          "The code that goes on after a break does not say how to generate it again."),
    Patch(Scope.WITNESS, "cache.frames.witness:Witness.make_variable",
          f"{_VARIABLES}VariableTracker.__init__(self, ...)",
          "Many functions and classes are read without a guard."),
    Patch(Scope.WITNESS, "cache.frames.witness:Witness.make_guard",
          "torch._guards:Source.make_guard(self, fn)",
          "So is all that the standard library reads of its own globals, such as os.environ."),
    Patch(Scope.WITNESS, "cache.frames.witness:Witness.call_torch",
          f"{_VARIABLES}TorchInGraphFunctionVariable.call_function{_CALL}",
          "A rank, a device's properties and their kin become constants without a guard."),
    Patch(Scope.WITNESS, "cache.frames.witness:Witness.call_for_constant",
          f"{_FUNCTIONS}invoke_and_store_as_constant(tx, fn, name, args, kwargs)",
          "So does the result of a function under assume_constant_result."),
    Patch(Scope.WITNESS, "cache.frames.witness:Witness.call_builtin",
          f"{_VARIABLES}BuiltinVariable.call_function{_CALL}",
          "So do id() and hash(), which are never the same again."),
    Patch(Scope.AUTOGRAD, "capture.aot:keep_gradient_dense",
          f"{_AOT}.schemas:MemoryFormatMeta.from_tensor(t[, force_use_memory_format])",
          "A gradient is copied to its result's strides, which loses elements where those overlap.",
          since=(2, 12)),
    Patch(Scope.AUTOGRAD, "capture.aot:differentiate_without_autocast",
          "torch.autograd:_engine_run_backward(t_outputs, ...)",
          "Under the forward's autocast, what a model keeps in float32 gets 16-bit gradients.",
          until=(2, 8)),
    Patch(Scope.AUTOGRAD, "capture.aot:keep_linalg_checks",
          "torch.fx:Node.is_impure(self[, impure_random])",
          "The check that raises the errors of cholesky and its kin is dropped as dead code.",
          upstream=182965, until=(2, 12)),
    Patch(Scope.AUTOGRAD, "capture.in_place:slice_only_from_the_start",
          "torch._higher_order_ops.auto_functionalize:try_use_slice(base, tensor)",
          "A custom op writes to another slice of an input that lies inside a larger tensor."),
    Patch(Scope.AUTOGRAD, "capture.partition:save_unrepeatable_results",
          "torch._functorch.partitioners:choose_saved_values_set(joint_graph, node_info, ...)",
          "To meet a memory budget, backward draws a dropout mask anew, or reads a changed input."),
    Patch(Scope.AUTOGRAD, "capture.descriptors:note_copied_over",
          f"{_AOT}.jit_compile_runtime_wrappers:aot_dispatch_autograd_graph(flat_fn, ...)",
          "The joint graph does not say which of its inputs are written to.", until=(2, 8)),
    Patch(Scope.OWN_AUTOGRAD, "capture.decompositions:upsample_by_repeating",
          "torch._decomp.decompositions:_upsample_nearest(input, output_size, scales, exact)",
          "Upsampling is traced as indexing, whose gradient is a slow scatter and not a sum."),
    Patch(Scope.OWN_AUTOGRAD, "capture.partition:save_no_idle_states",
          "torch._functorch.partitioners:functionalize_rng_ops(joint_module, ...)",
          "A checkpoint saves and restores the random state around attention that has no dropout.",
          until=(2, 15)),
    Patch(Scope.OWN_AUTOGRAD, "capture.speedups:print_only_if_logged",
          "torch._functorch.aot_autograd:create_aot_state(stack, flat_fn, ...)",
          "Each graph is printed with all its sizes, even with logs off.",
          since=(2, 9)),
    Patch(Scope.OWN_AUTOGRAD, "contain.generators:leave_generators_alone",
          "torch._functorch.aot_autograd:preserve_rng_state([device_type, device_index])",
          "The generators are rewound after tracing, whoever drew from them meanwhile."),
    Patch(Scope.CACHING, "cache.aot_wrappers:note_arguments",
          f"{_AOT}.graph_compile:_cache_inference_info(aot_config, ...)",
          "The record of AOTAutograd's wrappers is made only for Inductor's own cache."),
    Patch(Scope.CACHING, "cache.aot_wrappers:note_arguments",
          f"{_AOT}.graph_compile:_cache_autograd_info(aot_config, ...)",
          "The record of AOTAutograd's wrappers is made only for Inductor's own cache."),
)
# fmt: on


def _since(release: tuple[int, int], setting: str, value: object) -> dict[str, object]:
    return {setting: value} if release <= RELEASE else {}


# torch's own switches, as `dynamo.x` for `torch._dynamo.config.x`.
SETTINGS: dict[Scope, dict[str, object]] = {
    Scope.CAPTURE: {
        "dynamo.skip_nnmodule_hook_guards": False,  # a hook that is added later must take effect
        # or a weight whose `.data` is replaced is still taken to have its old type and layout
        **_since((2, 7), "dynamo.skip_tensor_guards_with_matching_dict_tags", False),
        # It would skip the guard that a block is still like the first, which shows it no dict.
        **_since((2, 9), "dynamo.use_recursive_dict_tags_for_guards", False),
        "dynamo.suppress_errors": False,  # a fault must reach us
        # a profiler's mark, which costs every call
        **_since((2, 8), "dynamo.record_runtime_overhead", False),
        # Left whole, a nested region would be a library call. We find repeated blocks ourselves.
        **_since((2, 12), "dynamo.inline_invoke_subgraph", True),
        # in the place of `skip_ddp_splitter`
        **({"dynamo.optimize_ddp": "no_optimization"} if RELEASE < (2, 7) else {}),
    },
    Scope.OPTIONAL_BREAKS: {"dynamo.use_numpy_random_stream": True},  # and not torch's generator
    Scope.STATIC_RETRY: {
        "dynamo.allow_ignore_mark_dynamic": True,
        "dynamo.assume_static_by_default": True,
        "dynamo.automatic_dynamic_shapes": False,
        "dynamo.specialize_float": True,
    },
    Scope.OWN_AUTOGRAD: {
        "functorch.cse": False,  # it imports all of Inductor, and takes 0.0 for -0.0
        # it draws other numbers than eager
        **_since((2, 7), "functorch.graphsafe_rng_functionalization", False),
    },
    Scope.FOREIGN_AUTOGRAD: {
        # so that its fault can be searched
        **_since((2, 10), "functorch.force_non_lazy_backward_lowering", True),
        "functorch.donated_buffer": False,  # or `retain_graph=True` is refused
    },
}
