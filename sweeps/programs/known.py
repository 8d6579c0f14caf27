"""The seeds below 10,000 that differ from eager mode for a reason in docs/conformance.md."""

SEEDS_BY_REASON = {
    "traced strides": [
        *(704, 1730, 2187, 2849, 3551, 3676, 3780, 4039),
        *(4103, 5767, 6014, 6500, 8917, 9554, 9921),
    ],
    "gelu of infinity": [1223, 3239, 6201, 7377, 9132],
    "a gradient at NaN": [1677, 8946, 9457],
    "a last place before a discontinuous op": [1987, 2708, 3616, 4680, 8573, 8767, 9673],
    "rounding, where ours is nearer to float64": [2149, 2814, 7111],
    "rounding, where eager's may be nearer": [409, 4379, 5745],
    "AOTAutograd fails on a piece that we cut": [8822],
    "tracing does not end": [6710],
}
KNOWN = {str(seed): reason for reason, seeds in SEEDS_BY_REASON.items() for seed in seeds}
