"""Dynamo's part: one trace of a call, as guards that say when it holds and as bytecode that replays it.

This drives Dynamo's frame compiler directly. `torch.compile` would add its frame hook to each call, and would give
up, or fail, after a few traces of one function.
"""

import builtins
import contextlib
import functools
import inspect
import itertools
import re
import types
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any
from unittest import mock

import torch
import torch.fx.experimental._config as shape_config
from torch import fx
from torch._dynamo import convert_frame, exc, output_graph, utils
from torch._dynamo.graph_bytecode_inputs import get_external_object_by_index
from torch._dynamo.guards import CheckFunctionManager, GuardBuilder
from torch._dynamo.hooks import Hooks
from torch._dynamo.source import TensorProperty, TensorPropertySource
from torch._dynamo.symbolic_convert import InstructionTranslator
from torch._dynamo.types import GuardFilterEntry
from torch._dynamo.variables.torch_function import torch_function_mode_stack_state_mgr as function_modes
from torch._guards import CompileContext, compile_context
from torch.utils._python_dispatch import is_traceable_wrapper_subclass
from torch.utils._pytree import tree_leaves

from matweld.fusion.errors import DefinitionError, InputError, MatweldError
from matweld.tracing.aten import no_logged_failures
from matweld.tracing.idioms import restore_ops
from matweld.tracing.scaled import put_stand_in

MAX_OPS = 1_000

_DYNAMO = {
    # Sizes and numbers are symbols from the first trace on.
    "assume_static_by_default": False,
    "automatic_dynamic_shapes": False,
    "specialize_float": False,
    # Each of these saves time by letting some change go unnoticed.
    "skip_nnmodule_hook_guards": False,
    "skip_tensor_guards_with_matching_dict_tags": False,
    "use_recursive_dict_tags_for_guards": False,
    "assume_dunder_attributes_remain_unchanged": False,
    "record_runtime_overhead": False,
}


@dataclass
class Trace:
    """`holds` takes a dict of the three arguments of `replay`: function, args and kwargs.

    `holds_but_for_sizes` leaves out what follows from the sizes and strides of the graph's own inputs. It never
    holds for a replay that must not be started twice.
    """

    holds: Callable[[dict[str, Any]], bool]
    holds_but_for_sizes: Callable[[dict[str, Any]], bool]
    replay: Callable[..., Any]
    watched: list[weakref.ref[Any]]


def _call(function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return function(*args, **kwargs)


def _never(call: dict[str, Any]) -> bool:
    return False


def capture(
    call: dict[str, Any],
    backend: Callable[[fx.GraphModule, list[Any]], Callable[..., Any]],
    expire: Callable[[Trace], None],
) -> Trace:
    """`backend` gets the graph with its fake inputs, and gives what runs it.

    Guards know some objects by their address, so `expire` is called when one of those is freed.
    """
    _check_call(**call)
    code, scope = _call.__code__.replace(), _globals_of(call["function"])
    runners, grad_mode = {}, torch.is_grad_enabled()
    sized: list[str] = []

    def compile_graph(module: fx.GraphModule, _: object) -> Callable[..., Any]:
        _pass_plain_inputs(module)
        restore_ops(module)
        inputs = [node.meta["example_value"] for node in module.graph.find_nodes(op="placeholder")]
        try:
            _refuse_effects(module.graph, grad_mode)
            runner = runners[module.meta["backend_id"]] = backend(module, inputs)
        except MatweldError as error:
            raise _Refusal(error) from None
        # Only a launch can end a replay, and a random number that Python drew before it cannot be put back.
        is_plain = not needs_gradient(module) and not has_wrappers(inputs)
        if is_plain and _tensor_outputs(module) and not InstructionTranslator.current_tx().output.random_calls:
            arguments = (node.meta["grapharg"] for node in module.graph.find_nodes(op="placeholder"))
            sized.extend(argument.source.name for argument in arguments if argument.is_tensor)
        return runner

    with (
        convert_frame.compile_lock,
        _own_errors(**call),
        no_logged_failures(),
        _checked_ops(),
        # Beside a GPU, the bytecode would look up the current stream on each call, for graphs that switch streams.
        mock.patch.object(output_graph, "has_user_objects", lambda: False),
        torch._dynamo.config.patch(_DYNAMO),
        shape_config.patch(use_duck_shape=False),  # type: ignore[attr-defined]
        utils.get_metrics_context(),
        utils.dynamo_timed("matweld_fuse"),
        compile_context(CompileContext(convert_frame.get_compile_id({}))),
    ):
        with function_modes:
            names = vars(builtins)
            output = convert_frame.compile_frame(code, scope, dict(call), names, (), compile_graph, True, set())  # type: ignore[arg-type]
        with _known_by_address() as known:
            guards = output.build_guards(code)
        # A guard's record of its first build serves only export, and on a NumPy array it makes a second build raise.
        with _no_guards_on_sizes(sized), mock.patch.object(GuardBuilder, "_set_guard_export_info"):
            quick = output.build_guards(code, Hooks(guard_filter_fn=_matter_without_gradients))

    graph = output.tracer_output.output_graph
    assert graph is not None and guards.guard_manager is not None and quick.guard_manager is not None
    scope.update(runners)  # in place of Dynamo's wrappers, which only switch its frame hook off
    utils.CleanupManager.instance[output.bytecode] = graph.cleanups
    replay = types.FunctionType(output.bytecode, scope)
    trace = Trace(guards.guard_manager.root.check, quick.guard_manager.root.check if sized else _never, replay, [])
    trace.watched += [weakref.ref(value, lambda _: expire(trace)) for value in known]
    if classes := [value for value in known if isinstance(value, type) and issubclass(value, torch.nn.Module)]:
        state = _module_state(classes)
        for manager in (guards.guard_manager, quick.guard_manager):
            manager.root.add_lambda_guard(lambda _: _module_state(classes) == state, ["forward and global hooks"], None)
    return trace


@contextlib.contextmanager
def _known_by_address() -> Iterator[Iterable[Any]]:
    """Lists the objects whose address the guards hold, of those that can be watched."""
    id_ref, known = CheckFunctionManager.id_ref, {}

    def noting(manager: CheckFunctionManager, value: object, *args: Any, **kwargs: Any) -> int:
        address = id_ref(manager, value, *args, **kwargs)
        if address in manager._weakrefs:
            known[address] = value
        return address

    with mock.patch.object(CheckFunctionManager, "id_ref", noting):
        yield known.values()


def _module_state(classes: list[type[torch.nn.Module]]) -> list[Any]:
    """What a module's call depends on, and Dynamo does not guard."""
    hooks = torch.nn.modules.module._global_forward_pre_hooks, torch.nn.modules.module._global_forward_hooks
    return [*(each.forward for each in classes), *hooks[0], *hooks[1]]


def needs_gradient(module: fx.GraphModule) -> bool:
    """Whether eager would give an output of Dynamo's graph a gradient."""
    return any(x.requires_grad and (torch.is_grad_enabled() or x.grad_fn is not None) for x in _tensor_outputs(module))


def has_wrappers(inputs: Sequence[Any]) -> bool:
    """Whether a tensor holds others and computes through them, as a DTensor does."""
    return any(map(is_traceable_wrapper_subclass, inputs))


def _tensor_outputs(module: fx.GraphModule) -> list[torch.Tensor]:
    outputs = [node.meta.get("example_value") for node in module.graph.output_node().all_input_nodes]
    return [x for x in outputs if isinstance(x, torch.Tensor)]


def _matter_without_gradients(guards: Sequence[GuardFilterEntry]) -> list[bool]:
    return [guard.guard_type != "AUTOGRAD_SAVED_TENSORS_HOOKS" for guard in guards]


def _no_guards_on_sizes(tensors: list[str]) -> contextlib.AbstractContextManager[Any]:
    """Drops each guard that reads only sizes and strides of these tensors. Guards name locals `L` and globals `G`."""
    add = GuardBuilder.add_python_lambda_leaf_guard_to_root
    reads = [f"{tensor}.{method}()" for tensor in tensors for method in ("size", "stride")]

    def is_kept(test: str) -> bool:
        rest = functools.reduce(lambda text, read: text.replace(read, ""), reads, test)
        return rest == test or bool(re.search(r"\b[LG]\[|___", rest))

    def add_rest(builder: GuardBuilder, tests: list[str], *args: Any, **kwargs: Any) -> None:
        if kept := list(filter(is_kept, tests)):
            add(builder, kept, *args, **kwargs)

    return mock.patch.object(GuardBuilder, "add_python_lambda_leaf_guard_to_root", add_rest)


def _check_call(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    if torch._C._are_functorch_transforms_active():
        raise InputError(
            "torch.func's transforms cannot take a fused function; use torch.autograd for its gradient, or __wrapped__"
        )
    try:
        inspect.signature(function, follow_wrapped=False).bind(*args, **kwargs)
    except TypeError as error:
        raise InputError(f"the arguments do not fit {_name(function)}: {error}") from None
    except ValueError:
        pass  # a function written in C


def _refuse_effects(graph: fx.Graph, grad_mode: bool) -> None:
    """These calls would act once, while the graph is traced, and leave no op behind."""
    if graph.find_nodes(op="call_function", target=get_external_object_by_index):
        raise DefinitionError("a fused function cannot use a stream or an event; do that around its call")
    switches = graph.find_nodes(op="call_function", target=torch._C._set_grad_enabled)
    if switches and switches[-1].args[0] != grad_mode:
        raise DefinitionError("a fused function cannot leave set_grad_enabled changed; use `with torch.no_grad():`")


def _name(function: Any) -> str:
    return getattr(function, "__name__", type(function).__name__)


def _body(function: Any) -> Any:
    return function.forward if isinstance(function, torch.nn.Module) else function


def _globals_of(function: Any) -> dict[str, Any]:
    """Dynamo finds other globals than its frame's by their module's name, which misleads it in a file run by `exec`."""
    return getattr(inspect.unwrap(_body(function)), "__globals__", globals())


def _pass_plain_inputs(module: fx.GraphModule) -> None:
    """Dynamo would pass each float as a new tensor, and each size as an argument. Both take microseconds."""
    graph = module.graph
    inputs = {node.meta["grapharg"].source: node for node in graph.find_nodes(op="placeholder")}
    first = next(node for node in graph.nodes if node.op != "placeholder")
    readers = {TensorProperty.SIZE: "size", TensorProperty.STRIDE: "stride"}
    with graph.inserting_before(first):
        for source, node in inputs.items():
            if not isinstance(source, TensorPropertySource) or source.base not in inputs:
                continue
            if node.users and source.prop in readers:
                node.replace_all_uses_with(graph.call_method(readers[source.prop], (inputs[source.base], source.idx)))
            if not node.users:
                graph.erase_node(node)
    for node in graph.find_nodes(op="placeholder"):
        argument, users = node.meta["grapharg"], list(node.users)
        if argument.pass_arg_as_tensor and not argument.is_tensor and [user.target for user in users] == ["item"]:
            argument.pass_arg_as_tensor, node.meta["example_value"] = False, users[0].meta["example_value"]
            users[0].replace_all_uses_with(node)
            graph.erase_node(users[0])
    module.recompile()


class _Refusal(BaseException):
    """Carries an error past Dynamo, which would report it as a fault of its own."""


@contextlib.contextmanager
def _checked_ops() -> Iterator[None]:
    """Stops Dynamo before it changes a setting, or unrolls a long loop for minutes, and puts in the stand-ins.

    The caller holds Dynamo's lock.
    """
    create, count = output_graph.SubgraphTracer.create_node, itertools.count(1)

    def checking(tracer: Any, op: str, target: Any, *args: Any, **kwargs: Any) -> fx.Node:
        if op.startswith("call") and next(count) > MAX_OPS:
            raise _Refusal(DefinitionError(f"a traced function has at most {MAX_OPS:,} ops; fuse smaller parts of it"))
        name = _name(target).lstrip("_")
        is_own = getattr(target, "__module__", None) in ("torch", "torch._C")
        if op == "call_function" and re.fullmatch(r"set_(?!grad_enabled).+", name) and is_own:
            raise _Refusal(DefinitionError(f"a fused function cannot call {name}; change the setting around its call"))
        node = create(tracer, op, target, *args, **kwargs)
        put_stand_in(node)
        return node

    with mock.patch.object(output_graph.SubgraphTracer, "create_node", checking):
        yield


@contextlib.contextmanager
def _own_errors(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Iterator[None]:
    name = _name(function)
    try:
        yield
    except _Refusal as refusal:
        raise refusal.args[0] from None
    except exc.TorchRuntimeError as error:
        # Dynamo's reason has symbols in the place of sizes.
        shapes = ", ".join(str(list(x.shape)) for x in tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor))
        given = f", whose shapes are {shapes}" if shapes else ""
        raise InputError(f"PyTorch rejects these arguments of {name}{given}: {_cause(error)}") from error
    except exc.TorchDynamoException as error:
        if str(error).startswith(("Observed exception", "Assertion failed")):
            raised = re.findall(r"Developer debug context: (raised .*)", str(error))
            raise InputError("\n  ".join([f"{name} fails on these arguments", *raised, *_line(error)])) from error
        raise DefinitionError(
            f"{name} cannot be traced as one graph: {_cause(error)}\nMove that part out of the fused function."
        ) from error


def _cause(error: Exception) -> str:
    """Dynamo's reason and the user's line, without its hints, which are about `torch.compile`."""
    lines = [line.strip() for line in str(getattr(error, "inner_exception", error)).splitlines()]
    reason = itertools.takewhile(lambda line: line and not line.startswith("Hint:"), lines)
    return "\n  ".join([*reason, *_line(error)])


def _line(error: Exception) -> list[str]:
    frames = [frame for frame in getattr(error, "real_stack", None) or () if frame.filename != __file__]
    return [f"at {frame.filename}:{frame.lineno}: {frame.line}" for frame in frames[-1:]]
