"""The statements that programs are made of. One that eager mode refuses is drawn again.

x, y, z: tensors. f: x if it is a float. d, e: dimensions of x. dims, order: some or all of them.
at: the start of a subscript that reaches dimension d. k, j: small numbers. c: a constant.
i: any positions along d. u: distinct positions along d. like: positions along d, shaped as x.
"""

VIEWS = (
    "{x}.transpose({d}, {e})",
    "{x}.permute({order})",
    "{x}[{at}{slice}]",
    "{x}[{at}{slice}]",
    "{x}[{at}: {x}.shape[{d}] // 2]",
    "{x}.select({d}, {signed})",
    "{x}.unsqueeze({d})",
    "{x}.unsqueeze({d}).expand(*{x}.shape[:{d}], {k}, *{x}.shape[{d}:])",
    "{x}.expand_as({y})",
    "{x}.flatten({d})",
    "{x}.reshape(-1)",
    "{x}.reshape({y}.shape)",
    "{x}.reshape({x}.shape[::-1])",
    "{x}.unflatten({d}, (-1, {k}))",
    "{x}.unflatten({d}, ({k}, -1))",
    "{x}.chunk({k}, {d})[-1]",
    "{x}.split({piece}, {d})[0]",
    "{x}.diagonal({signed}, {d}, {e})",
    "{x}.unfold({d}, {k}, {j})",
    "{x}.detach()",
)

POINTWISE = (
    *(f"{{x}} {op} {{y}}" for op in ("+", "-", "*", "+", "-", "*", "<", "==", ">=", "&", "|", "^")),
    *(f"{{x}} {op} {{c}}" for op in ("+", "*", "-", ">", "!=", "%", "//", "/")),
    *(
        f"{{x}}.{op}()"
        for op in ("neg", "abs", "relu", "sign", "floor", "round", "isnan", "square")
    ),
    *(f"{{x}}.{op}()" for op in ("tanh", "sigmoid", "sin", "erf", "logical_not")),
    *(f"F.{op}({{f}})" for op in ("gelu", "silu", "softplus", "leaky_relu", "hardtanh", "elu")),
    "{x}.clamp(-2, 2).exp()",
    "({x}.abs() + 1).log()",
    "({x}.abs() + 1).rsqrt()",
    "{x} / ({y}.abs() + 1)",
    "{x} + {x}.shape[{d}]",
    "{x} / ({y}.numel() + 1)",
    "torch.maximum({x}, {y})",
    "torch.where({x} > {c}, {y}, {z})",
    "torch.addcmul({x}, {y}, {z}, value={k})",
    "{x}.masked_fill({y} > 0, {c})",
    "{x}.clamp({signed}, {k})",
    "{x} + torch.arange({x}.shape[-1], device={x}.device)",
    "torch.full_like({x}, {k})",
    "{x}.new_zeros({x}.shape)",
)

CASTS = (
    "{x}.to({float_type})",
    "{x}.to({float_type})",
    "{x}.nan_to_num(0, 9, -9).clamp(0, 100).to({integer_type})",
    "{x}.bool()",
    "{x}.clone()",
    "{x}.contiguous()",
    "{x}.contiguous(memory_format=torch.channels_last)",
)

REDUCTIONS = (
    *(f"{{x}}.{op}({{dims}}, keepdim={{flag}})" for op in ("sum", "sum", "mean", "amax", "amin")),
    *(f"{{x}}.{op}({{d}}, keepdim={{flag}})" for op in ("any", "all", "argmax", "argmin")),
    *(f"{{f}}.{op}({{d}})" for op in ("softmax", "log_softmax", "logsumexp", "cumsum")),
    "{x}.sum()",
    "{x}.max()",
    "{x}.max({d}, keepdim={flag})[0]",
    "{x}.min({d})[1]",
    "{x}.clamp(-1, 1).prod({d})",
    "{x}.var({dims}, correction=0, keepdim={flag})",
    "{x}.norm({k}, {d})",
    "{x} - {x}.mean({dims}, keepdim=True)",
    "{x} * {x}.amax({dims}, keepdim=True)",
    "F.layer_norm({x}, {x}.shape[{d}:], eps=0.1)",
    "F.group_norm({x}, {k}, eps=0.1)",
    "F.batch_norm({x}, None, None, training=True, eps=0.1)",
    "F.max_pool2d({x}, {k}, {j}, {k} // 2, ceil_mode={flag})",
    "F.avg_pool2d({x}, {k}, {j}, {k} // 2, ceil_mode={flag})",
    "{f} @ {y}.mT",
)

MOVES = (
    "torch.cat([{x}, {y}], {d})",
    "torch.cat([{x}[{at}{slice}], {y}, {z}], {d})",
    "torch.cat([{x}, {y}, {x}[{at}{slice}], {z}, {x} * 2], {d})",
    "torch.stack([{x}, {y}], {d})",
    "F.pad({x}, ({signed}, {k}), value={j})",
    "F.pad({x}, ({j}, 0, {signed}, {k}))",
    "F.pad({x}, ({j}, {k}), mode={padding})",
    "{x}.flip({dims})",
    "{x}.roll({signed}, {d})",
    "{x}.repeat({repeats})",
    "{x}.repeat_interleave({k}, {d})",
    "{x}.tril({signed})",
    "{x}.triu({signed})",
    "F.interpolate({x}, scale_factor={k})",
    "{x}.index_select({d}, {i})",
    "{x}[{at}{i} - 1]",
    "{x}.gather({d}, {like})",
    "{x}.scatter_add({d}, {like}, {x})",
    "{x}.index_fill({d}, {i}, {k})",
    "{x}.slice_scatter({y}[{at}1::{k}].to({x}.dtype), {d}, 1, None, {k})",
    "{x}.sort(dim={d}, stable=True)[0]",
)

# These write to x. Here y and z are copied first if they share its memory.
UPDATES = (
    *(f"{{x}}.{op}({{y}})" for op in ("add_", "mul_", "sub_", "copy_")),
    *(f"{{x}}.{op}()" for op in ("zero_", "neg_", "relu_", "tril_")),
    "{x}.add_({c})",
    "{x}.masked_fill_({y} > 0, {k})",
    "{x}.copy_({x}.flip({d}))",
    "{x}.sub_({x}.sum({d}, keepdim=True))",
    "{x}[{at}{slice}] = {k}",
    "{x}[{at}{slice}] *= {k}",
    "{x}[{at}{slice}] += {y}[{at}{slice}]",
    "{x}[{at}{signed}] = {y}",
    "{x}[{at}{signed}] = {y}[{at}0]",
    "{x}[{at}{signed}] += {x}.sum({d})",
    "{x}[{at}1:] = {x}[{at}:-1].clone()",
    "{x}[{at}{u}] = {y}[{at}{u}].to({x}.dtype)",
    "{x}[{x} > {c}] = {k}",
    "{x}.index_add_({d}, {u}, {y}[{at}{u}])",
    "{x}.index_fill_({d}, {i}, {k})",
    "{x}.scatter_add_({d}, {like}, {y})",
)

# The rest are the themes' own. n: a number worked out from x's size along d.
SIZES = (
    *(f"{{x}}[{{at}}{part}]" for part in ("{n}:", ":{n}", "::max(1, {n})", "-max(1, {n}):")),
    "{x}[{at}{n} :: max(1, {x}.shape[{d}] // {m})]",
    "{x}.narrow({d}, min({n}, {x}.shape[{d}] - 1), 1)",
    "{x}.select({d}, min({n}, {x}.shape[{d}] - 1))",
    "{x}.unfold({d}, min({k}, {x}.shape[{d}]), max(1, {n}))",
    "{x}.roll({n}, {d})",
    "{x}.tril({n} - {k})",
    "F.pad({x}, ({n}, -{x}.shape[-1] % {m}))",
    "{x}.repeat_interleave(min({k}, max(1, {n})), {d})",
    "{x} + {n}",
    "{x} / max(1, {n})",
    "{x} + ({n} * 6364136223846793005 + {k}) % 1009",
    "{x} + ({k} - {n}) // {j} + ({k} - {n}) % {m}",
    "{x}.flatten()[torch.arange({n}, device={x}.device) % {x}.numel()]",
    "torch.arange({n}, {x}.shape[{d}] + 9, max(1, {n}), device={x}.device)",
)

STATISTICS = (
    *(f"{{f}}.{op}({{dims}}, correction=0, keepdim={{flag}})" for op in ("var", "std")),
    "torch.stack([{f}, {f}]).std({d} + 1) == 0",  # With one result, eager's is not exact.
    "torch.var_mean({f}, {d})[1]",
    "{f}.mean({dims})",
    "{f}.norm(2, {d})",
    "F.normalize({f}, dim={d})",
    "F.layer_norm({f}, {x}.shape[{d}:], eps={eps})",
    "F.rms_norm({f}, {x}.shape[{d}:], eps={eps})",
    "F.group_norm({f}, {k}, eps={eps})",
    "F.instance_norm({f}, eps={eps})",
    "F.batch_norm({f}, None, None, training=True, eps={eps})",
    "{f}.logsumexp({d})",
)

# w and b are a weight and a bias that fit the input x.
PRODUCTS = (
    "F.linear({x}, w, b)",
    "F.linear({x}, w)",
    "F.linear(x, w * {c}, b).relu()",
    "torch.mm(x, w.mT)",
    "{x} @ w",
    "{x}.mT @ {y} / 64",
    "torch.addmm(b, {x}, w.mT, alpha={k}, beta={c})",
    "torch.stack([x, x.flip(0)]) @ w.mT",
)

CONVOLUTIONS = (
    "F.conv2d({x}, w, b, padding={j} - 1)",
    "F.conv2d({x}, w, stride=({j}, {k} // 3 + 1), padding=1)",
    "F.conv2d(x, w * {c}, b, dilation={j}, padding={j})",
    "F.conv2d(F.pad({x}, (1, 1, 1, 1), {padding}), w, b)",
    "F.conv2d(F.interpolate({x}, scale_factor=2), w, b, stride=2)",
    "F.conv2d({x}, w.transpose(0, 1), padding=1)",
    "F.conv_transpose2d({x}, w)",
)

EFFECTS = (
    "F.dropout({f}, 0.5)",
    "{x} + torch.rand({x}.shape, device={x}.device)",
    "{x} * (torch.rand_like({f}) < 0.5)",
    "torch.empty_like({x}).copy_({y})",
    "count_up({x}.detach().clone()[{at}{slice}])",
    "count_up({x}) * 2",
    "count_up({x}[{at}{slice}]).clone()",
    "count_up({x}.select({d}, {signed}))",
)
