"""Refuses what a trace cannot hold, and turns Dynamo's failures into errors that name their cause."""

import contextlib
import inspect
import itertools
import re
import traceback
from collections.abc import Iterator
from typing import Any

import torch
from torch import fx

from matweld.frontends.aten.rules.scaled import put_stand_in, stand_in_for
from matweld.frontends.torch.hooks import UntraceableHook
from matweld.frontends.torch.launcher import NO_FORWARD_GRADIENT
from matweld.fusion.errors import DefinitionError, InputError
from matweld.runtime.torch_private import (
    TorchDynamoException,
    TorchRuntimeError,
    UnspecializedNNModuleVariable,
    are_functorch_transforms_active,
    get_external_object_by_index,
    overridden,
    set_grad_enabled,
    tree_leaves,
)

MAX_OPS = 1_000


def check_call(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    if are_functorch_transforms_active():
        raise InputError(
            "torch.func's transforms cannot take a fused function; use torch.autograd for its gradient, or __wrapped__"
        )
    try:
        inspect.signature(function, follow_wrapped=False).bind(*args, **kwargs)
    except TypeError as error:
        raise InputError(f"the arguments do not fit {_name(function)}: {error}") from None
    except ValueError:
        pass  # a function written in C


def refuse_effects(graph: fx.Graph, grad_mode: bool) -> None:
    """Refuses the calls that would act once, while the graph is traced, and leave no op behind."""
    if graph.find_nodes(op="call_function", target=get_external_object_by_index):
        raise DefinitionError("a fused function cannot use a stream or an event; do that around its call")
    switches = graph.find_nodes(op="call_function", target=set_grad_enabled)
    if switches and switches[-1].args[0] != grad_mode:
        raise DefinitionError("a fused function cannot leave set_grad_enabled changed; use `with torch.no_grad():`")


def _name(function: Any) -> str:
    return getattr(function, "__name__", type(function).__name__)


class Refusal(BaseException):
    """Carries an error past Dynamo, which would report it as a fault of its own."""


@contextlib.contextmanager
def checked_ops() -> Iterator[None]:
    """Stops Dynamo before it changes a setting, or unrolls a long loop for minutes, and puts in the stand-ins."""
    count = itertools.count(1)

    def is_allowed(is_listed: Any, function: object) -> bool:
        """PyTorch 2.11's Dynamo does not know the second version of the scaled product."""
        return is_listed(function) or (inspect.isbuiltin(function) and stand_in_for(function) is not None)

    def checking(create: Any, tracer: Any, op: str, target: Any, *args: Any, **kwargs: Any) -> fx.Node:
        if op.startswith("call") and next(count) > MAX_OPS:
            raise Refusal(DefinitionError(f"a traced function has at most {MAX_OPS:,} ops; fuse smaller parts of it"))
        name = _name(target).lstrip("_")
        is_own = getattr(target, "__module__", None) in ("torch", set_grad_enabled.__module__)
        if name in ("make_dual", "set_fwd_grad_enabled"):
            problem = "a fused function cannot make a dual tensor, as make_dual and torch.func.jvp do"
            raise Refusal(DefinitionError(f"{problem}: a fusion computes no forward gradient"))
        if op == "call_function" and re.fullmatch(r"set_(?!grad_enabled).+", name) and is_own:
            raise Refusal(DefinitionError(f"a fused function cannot call {name}; change the setting around its call"))
        node = create(tracer, op, target, *args, **kwargs)
        put_stand_in(node)
        return node

    with overridden("create_node", checking), overridden("is_callable_allowed", is_allowed):
        yield


@contextlib.contextmanager
def own_errors(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Iterator[None]:
    name = _name(function)
    try:
        yield
    except Refusal as refusal:
        raise refusal.args[0] from None
    except (TorchRuntimeError, IndexError) as error:
        # Dynamo's reason has symbols in the place of sizes.
        shapes = ", ".join(str(list(x.shape)) for x in tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor))
        given = f", whose shapes are {shapes}" if shapes else ""
        reason = _own_error(error) or _cause(error)
        raise InputError(f"PyTorch rejects these arguments of {name}{given}: {reason}") from error
    except TorchDynamoException as error:
        if str(error).startswith(("Observed exception", "Assertion failed")):
            raised = re.findall(r"Developer debug context: (raised .*)", str(error))
            raise InputError("\n  ".join([f"{name} fails on these arguments", *raised, *_line(error)])) from error
        if str(error).startswith("Attempted to wrap a dual tensor"):
            raise InputError(NO_FORWARD_GRADIENT) from error
        if _is_in_a_hook(error):
            hook = UntraceableHook(f"a hook on a module in {name} cannot be traced: {_cause(error)}")
            callers: Any = (frame.f_locals.get("self") for frame, _ in traceback.walk_tb(error.__traceback__))
            hook.modules = [x.value for x in callers if issubclass(type(x), UnspecializedNNModuleVariable)]
            raise hook from error
        raise DefinitionError(
            f"{name} cannot be traced as one graph: {_cause(error)}\nMove that part out of the fused function."
        ) from error


def _own_error(error: BaseException | None) -> InputError | None:
    """The error of one of matweld's checks, if Dynamo has wrapped one."""
    while error is not None and not isinstance(error, InputError):
        error = error.__cause__ or error.__context__
    return error


def _is_in_a_hook(error: Exception) -> bool:
    """A module with hooks runs them, and its `forward_call`, from a function named `inner`."""
    frames = (x for x in getattr(error, "real_stack", None) or () if x.filename == torch.nn.modules.module.__file__)
    return any(frame.name == "inner" and "forward_call" not in frame.line for frame in frames)


def _cause(error: Exception) -> str:
    """Returns Dynamo's reason and the user's line, without its hints, which are about `torch.compile`."""
    lines = [line.strip() for line in str(getattr(error, "inner_exception", error)).splitlines()]
    reason = itertools.takewhile(lambda line: line and not line.startswith("Hint:"), lines)
    return "\n  ".join([*reason, *_line(error)])


def _line(error: Exception) -> list[str]:
    frames = [frame for frame in getattr(error, "real_stack", None) or () if frame.name != "_call"]
    return [f"at {frame.filename}:{frame.lineno}: {frame.line}" for frame in frames[-1:]]
