"""What each graph break is in the user's terms, and what removes it or a rule's firing."""

import re
from typing import NamedTuple

_MOVE_OUT = "Move it out of the compiled function."


class _Break(NamedTuple):
    reason: str  # a pattern for Dynamo's words in any release. Its group is put in for {}
    cause: str
    remedy: str


# The first that matches counts.
# fmt: off
_BREAKS = (
    _Break(r"builtin(?: operator `|: )print\b", "`print` is called",
           "Remove it, or print outside the compiled function."),
    _Break(r"Logger|builtin `?_warnings\.warn", "A message is logged",
           "Log outside the compiled function, or under `if not torch.compiler.is_compiling():`."),
    _Break(r"Tensor\.item|tolist|_local_scalar_dense",
           "A tensor is read as a Python number, by .item(), .tolist(), int() or float()",
           "Keep the value in a tensor, and read it after the call."),
    _Break(r"Data-dependent (?:branching|jump|assertion)|Dynamic control flow",
           "An `if`, `while` or `assert` tests a tensor's value",
           "Compute both sides and choose with torch.where, or test outside the function."),
    _Break(r"[Dd]ynamic shape operator.*aten\.nonzero\.",
           "A mask or `nonzero` gives a result whose size depends on the data",
           "Keep the size fixed: use torch.where or masked_fill in place of x[mask]."),
    _Break(r"[Dd]ynamic shape operator.*?aten\._?([a-z_]+)",
           "`{}` gives a result whose size depends on the data",
           "Move it out of the compiled function, or pass the op its size if it takes one."),
    _Break(r"[Dd]ata dependent operator.*?aten\.(\w+)", "`{}` gives a Python value of a tensor",
           "Use ops that give a tensor, or move it out of the compiled function."),
    _Break(r"disable.*?<(?:function|bound method) ([\w.<>]+)",
           "`{}` is under torch.compiler.disable",
           "Take that decorator off, or put it on only the part that cannot be traced."),
    _Break(r"torch\.compiler\.disable|disable\(\) wrapped",
           "A call is under torch.compiler.disable",
           "Take that decorator off, or put it on only the part that cannot be traced."),
    _Break(r"graph_break", "graph_break() is called", "Remove that call."),
    _Break(r"Tensor\.backward|autograd\.grad", "The backward pass is started inside",
           "Compile the forward pass and the loss, and call backward outside."),
    _Break(r"Unsafe side effect|Mutating a variable not in the current scope",
           "Code under a checkpoint or torch.cond changes a Python object outside it",
           "Make that change outside, or compile the function that is checkpointed."),
    _Break(r"RNN, GRU", "An RNN, GRU or LSTM cannot be traced",
           "Compile the layers before and after it."),
    _Break(r"sparse Tensor", "A sparse tensor cannot be traced",
           "Compile the dense work before and after it."),
    _Break(r"Observed exception", "An error is raised, and nothing in the function catches it",
           "Check for that case before the call."),
    _Break(r"copy\.deepcopy", "A tensor is copied with copy.deepcopy", "Use .clone()."),
    _Break(r"nn\.Parameter\(\)|nn_parameter", "A module or a weight is made during the call",
           "Make it in __init__."),
    _Break(r"builtin `?time\.|Call to a time function",
           "The clock is read", "Time the call from outside."),
    _Break(r"[Nn]um[Pp]y", "This use of NumPy cannot be traced",
           "Write it with torch's ops, or move it out of the compiled function."),
    _Break(r"builtin(?: operator `|: | `| (?!operator))(?:None\.)?([\w.]*\w)",
           "`{}` is not Python, so it cannot be traced", _MOVE_OUT),
    _Break(r"cannot be traced without its data", "An op needs a tensor's values to be traced",
           _MOVE_OUT),
)
# fmt: on

# For the rules of `semantics/rules.py`, where there is a better way than to move the line.
_RULES = {
    **dict.fromkeys(("overlapping_inputs", "late_overlap"), "Pass a clone of one of the two."),
    **dict.fromkeys(
        ("two_histories", "spread_write", "returned_view", "custom_write", "gapped_scatter"),
        "Compute a new tensor, in place of the write to this one.",
    ),
    "random_fill": "Draw a new tensor, as with torch.randn, and copy that in.",
    "unused_draw": "Remove the draw.",
    "byte_resize": "Convert to floats before resizing.",
    "fractional_resize": "Give the size, in place of the factor.",
    "result_in_use": "Return only the result that gets gradients, and detach the others.",
    "gradient_bucket": "A larger bucket_cap_mb gives fewer cuts, and less overlap.",
    "other_sharing": "Keep that variable in an object, as an attribute.",
    "handled_op": "Put the try block around the call of the compiled function.",
    "numpy_scalar": "Convert it with float() or int().",
    "python_random": "Draw outside and pass the number in a tensor, or draw with torch.",
    "legacy_constructor": "Use torch.tensor or torch.stack.",
    "padded_encoder": "Make the encoder with enable_nested_tensor=False.",
    "resized_out": "Drop out=, and use the result.",
    **dict.fromkeys(
        ("functorch", "forward_ad"), "Compile the function that applies the transform."
    ),
    "no_memory": "Use smaller inputs, so that memory does not run out.",
    "shared_limit": "Compile each nn.Sequential by itself, or remove the break in its caller.",
    "frequent_errors": "Check for that error before the call.",
    "no_kernel": "Change the attention as its warning says.",
}


def cause_of_break(reason: str) -> tuple[str, str]:
    """With its remedy. An unknown one keeps Dynamo's heading."""
    for each in _BREAKS:
        if found := re.search(each.reason, reason):
            return each.cause.format(*found.groups()), each.remedy
    heading = reason.strip().partition("\n")[0].partition(": ")[0][:160].rstrip(".")
    return f"Dynamo cannot trace this: {heading}", "Rewrite it, or " + _MOVE_OUT.lower()


def remedy_for_rule(rule: str) -> str:
    return _RULES.get(rule, _MOVE_OUT)
