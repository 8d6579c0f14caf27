"""Programs that AOTAutograd alone would refuse, or silently give another meaning."""

import gc
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint

import firesteel
from firesteel.capture import aot
from firesteel.compat.releases import RELEASE
from firesteel.ir.origin import CompilerError
from tests import planting
from tests.marks import since
from tests.programs import TORCH_ALONE, between, compare, leaf, matches_eager, until


class Quantise(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(x):
        return x.round()

    @staticmethod
    def setup_context(ctx, inputs, output):
        pass

    @staticmethod
    def backward(ctx, gradient):
        return gradient * 2

    @staticmethod
    def jvp(ctx, tangent):
        return tangent * 3


class Exp(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        result = x.exp()
        ctx.save_for_backward(result)
        return result

    @staticmethod
    def backward(ctx, gradient):
        return gradient * ctx.saved_tensors[0]


@since(2, 7, lacking="a way to compile what a transform calls")
@matches_eager(
    rules=["transformed_function", "forward_ad"],
    needs=until((2, 15), "at_custom_gradients"),
)
def test_transforms_use_a_custom_functions_own_rules(compile):
    def rounded(x):
        return Quantise.apply(x * 2).sin().sum()

    x = torch.randn(4)
    gradient = compile(lambda x: torch.func.grad(rounded)(x))(x)
    return gradient, compile(lambda x: torch.func.jvp(rounded, (x,), (x,)))(x)


@matches_eager(rules=["functorch"])
def test_transforms_apply_to_a_compiled_function(compile):
    wave, x = compile(lambda x: (x * 2).sin()), torch.randn(4)
    plain = wave(x), torch.vmap(wave)(x), torch.func.grad(lambda x: wave(x).sum())(x)
    functional = torch.func.functionalize(compile(lambda x: x.cos().add_(1)))(x)
    return plain, functional, torch.autograd.functional.jacobian(wave, x, vectorize=True)


@matches_eager(rules=["forward_ad", "transformed_function"], needs=until((2, 15), TORCH_ALONE))
def test_forward_mode_tangents_pass_through(compile):
    functions = compile(lambda x: x.sin() * 2), compile(lambda x: Quantise.apply(x) * 2)
    x = torch.randn(4)
    results = [function(x) for function in functions]
    with forward_ad.dual_level():
        duals = [function(forward_ad.make_dual(x, x + 1)) for function in functions]
        return results, [forward_ad.unpack_dual(dual).tangent for dual in duals]


@matches_eager(faults=["autograd"])
def test_gradient_taken_inside_is_differentiable(compile):
    weight = leaf(2, 5)

    def slope(x):
        return torch.autograd.grad((x @ weight).sin().sum(), x, create_graph=True)[0]

    compile(slope)(leaf(6, 2)).square().sum().backward()
    return weight.grad


def penalise(critic, x):
    (slope,) = torch.autograd.grad(critic(x).sum(), x, create_graph=True)
    slope.square().sum().backward()


@matches_eager(faults=["autograd"])
def test_penalty_in_a_later_step_repeats_dropout_and_updates_statistics_once(compile):
    model = nn.Sequential(nn.Linear(4, 8), nn.Dropout(0.3), nn.BatchNorm1d(8), nn.Tanh())
    critic = compile(model)
    critic(leaf(6, 4)).sum().backward()
    penalise(critic, leaf(6, 4))
    penalise(critic, leaf(6, 4))
    return [weight.grad for weight in model.parameters()], model.state_dict(), torch.rand(1)


@matches_eager(faults=["autograd"])
def test_penalty_uses_the_old_value_of_a_buffer_that_the_graph_updates(compile):
    model = nn.Sequential(nn.utils.parametrizations.spectral_norm(nn.Linear(4, 8)), nn.Tanh())
    penalise(compile(model), leaf(6, 4))
    return [weight.grad for weight in model.parameters()]


@matches_eager(faults=["autograd"])
def test_penalty_differentiates_a_custom_backward(compile):
    x = leaf(4)
    penalise(compile(lambda x: Exp.apply(x) * x), x)
    return x.grad


@matches_eager(faults=["autograd"])
def test_penalty_under_a_checkpoint(compile):
    x, block = leaf(4), compile(lambda x: x.sin().exp())
    penalise(lambda x: checkpoint(block, x, use_reentrant=False), x)
    return x.grad


def test_strict_raises_at_a_double_backward():
    with pytest.raises(CompilerError, match="create_graph"):
        penalise(firesteel.compile(lambda x: x.sin(), strict=True), leaf(3))


@matches_eager(rules=["result_in_use"], needs=["result_in_use"])
def test_returned_intermediate_sees_the_gradient_from_a_later_result(compile):
    def layers(x, weight):
        hidden = (x @ weight).relu_()
        features = hidden.tanh().t()
        return hidden, features, features.square().sum()

    weight = leaf(3, 3)
    hidden, features, loss = compile(layers)(torch.randn(4, 3), weight)
    hidden.retain_grad()
    features.register_hook(lambda gradient: gradient.clamp(-0.3, 0.3))
    saliency = torch.autograd.grad(loss, features, retain_graph=True)
    loss.backward()
    return saliency, hidden.grad, weight.grad


@matches_eager(rules=["result_in_use"], needs=["result_in_use"])
def test_returned_intermediate_that_is_used_through_an_idle_cast(compile):
    def layers(x):
        logits = x.sin()
        return logits, logits.float().contiguous().view(-1).square().sum()

    logits, loss = compile(layers)(leaf(3))
    logits.retain_grad()
    loss.backward()
    return logits.grad


@matches_eager(rules=["result_in_use"], needs=["result_in_use"])
def test_cut_at_an_intermediate_keeps_modes_sizes_and_floats(compile):
    def layers(x, weight, gain):
        with torch.autocast("cpu", torch.bfloat16):
            hidden = x @ weight
            with torch.no_grad():
                peak = hidden.float().abs().max()
            result = hidden @ weight
        return hidden, result.float().sum() * gain / peak / len(x)

    compiled, weight, gradients = compile(layers), leaf(4, 4), []
    for rows, gain in ((2, 0.5), (3, 2.0), (5, 4.0)):
        hidden, loss = compiled(torch.randn(rows, 4), weight, gain)
        gradients += torch.autograd.grad(loss, hidden)
    return gradients


def test_independent_results_stay_in_one_graph():
    report, _ = compare(lambda compile: compile(lambda x: (x.sin(), x.cos()))(leaf(3)))
    assert report["graphs"] == 1


@matches_eager
def test_unused_result_gives_no_gradient_and_no_nan(compile):
    heads = compile(lambda x, first, second: ((x * first).sum(), (x.sqrt() * second).sum()))
    found = []
    for x in (torch.rand(3), torch.zeros(3)):
        first, second = leaf(3), leaf(3)
        used, unused = heads(x.requires_grad_(), first, second)
        used.backward()
        found.append((x.grad.clone(), first.grad, second.grad))
        unused.backward()
        found.append(second.grad)
    return found


@matches_eager
def test_graph_can_be_retained_after_a_backward_that_did_not(compile):
    loss_of, weight = compile(lambda x, w: ((x @ w).tanh() @ w).sum()), leaf(3, 3)
    loss_of(torch.randn(2, 3), weight).backward()
    loss = loss_of(torch.randn(2, 3), weight)
    loss.backward(retain_graph=True)
    loss.backward()
    return weight.grad


@matches_eager(faults=["autograd"])
def test_input_that_eager_mode_does_not_save_may_be_overwritten(compile):
    batch, weight = torch.randn(3), leaf(3)
    loss = compile(lambda x, w: ((x * 2).sin() * w).sum())(batch, weight)
    batch.zero_()
    loss.backward()
    return weight.grad


def test_overwriting_what_eager_mode_saves_is_an_error():
    batch = torch.randn(3)
    loss = firesteel.compile(lambda x, w: (x * w).sum())(batch, leaf(3))
    batch.zero_()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
    assert not firesteel.report().to_dict()["fallbacks"]


def test_loss_does_not_keep_its_batch_after_backward():
    loss_of, weight = firesteel.compile(lambda x, w: (x * w).sum(), strict=True), leaf(3)
    loss_of(torch.randn(3), weight).backward()
    batch = torch.randn(3)
    loss, watcher = loss_of(batch, weight), weakref.ref(batch)
    loss.backward()
    del batch
    gc.collect()
    assert watcher() is None and loss.grad_fn is not None


@matches_eager(rules=["unused_draw"], needs=["unused_draw"] * (RELEASE != (2, 7)))
def test_unused_draw_still_moves_the_generator(compile):
    def noisy(x):
        torch.rand(3).sin()
        return x + torch.rand(2)

    return compile(noisy)(torch.zeros(2)), torch.rand(1)


def test_op_that_autograd_fails_on_is_cut_out(monkeypatch):
    table = {**aot.decompositions(), torch.ops.aten.erfc.default: planting.fail}
    monkeypatch.setattr(aot, "decompositions", lambda: table)

    def program(compile):
        x = leaf(5)
        return torch.autograd.grad(compile(lambda x: x.sin().erfc().cos().sum())(x), x)

    report, _ = compare(program, faults=["autograd"])
    assert [(each["stage"], each["op"]) for each in report["fallbacks"]] == [("autograd", "erfc")]
    assert report["graphs"] == 4


@matches_eager(needs=until((2, 13), "respell_trivial_dropout"))
def test_dropout_of_nothing_gives_its_input(compile):
    def bump(x):
        return F.dropout(x, 0.0).add_(1), F.dropout(x, training=False).mul_(2)

    x = torch.randn(5)
    return compile(bump)(x), x


@matches_eager(needs=["respell_trivial_dropout"])
def test_dropout_of_everything_draws_no_random_numbers(compile):
    return compile(lambda x: (F.dropout(x, 1.0), F.dropout(x, 0.5)))(torch.randn(50))


@matches_eager(needs=["respell_trivial_dropout"])
def test_dropout_at_a_symbolic_rate_draws_as_eager_does(compile):
    drop = compile(lambda x, rate: F.dropout(x, rate) + torch.rand(x.shape), dynamic=True)
    return [drop(torch.randn(50), rate) for rate in (0.5, 1.0, 0.0, 0.25, 1.0)]


@matches_eager(rules=["byte_resize"], needs=["byte_resize"])
def test_bytes_are_resized_with_eager_rounding(compile):
    image = torch.randint(256, (1, 3, 4, 4), dtype=torch.uint8)
    resize = compile(lambda x: F.interpolate(x.flip(3), size=(5, 7), mode="bilinear") // 1)
    return resize(image).tolist()


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize(("mode", "scale"), [("nearest", 2.15), ("bilinear", 1.15)])
def test_a_fractional_factor_that_gives_a_whole_ratio_resizes_as_in_eager(mode, scale, dynamic):
    def program(compile):
        resize = compile(lambda x: F.interpolate(x * 2, scale_factor=scale, mode=mode))
        images = [leaf(1, 4, rows, 12) for rows in (20, 5)]
        results = [resize(image) for image in images]
        return results, torch.autograd.grad([each.square().sum() for each in results], images)

    compare(program, rules=["fractional_resize"], needs=["fractional_resize"], dynamic=dynamic)


@matches_eager(rules=["margin_loss"], needs=until((2, 13), "margin_loss"))
def test_margin_losses_take_infinite_scores(compile):
    def losses(scores, labels):
        scores = scores * 2
        single = F.multi_margin_loss(scores, labels[:, 0], reduction="none")
        return single, F.multilabel_margin_loss(scores, labels, reduction="none")

    scores = torch.tensor([[0.5, torch.inf, 1.0], [2.0, -torch.inf, torch.inf]])
    return compile(losses)(scores, torch.tensor([[0, -1, 0], [2, -1, 0]]))


@matches_eager(needs=["contain.graph.keep_eager_strides"])
def test_batch_norm_of_a_transposed_sequence_is_contiguous(compile):
    norm = nn.BatchNorm1d(6)
    result = compile(lambda frames: norm(frames.mT).relu())(torch.randn(4, 9, 6))
    return result, result.stride()


def test_weights_that_are_added_get_gradients_of_their_own():
    weights = leaf(6), leaf(6), leaf(2, 3)
    total = firesteel.compile(lambda a, b, c: (a + b + c.flatten()) * 3, strict=True)
    for _ in range(2):
        total(*weights).sum().backward()
    assert [weight.grad.flatten().tolist() for weight in weights] == [[6.0] * 6] * 3


@matches_eager(needs=["keep_gradient_dense"])
def test_each_of_the_overlapping_windows_that_are_returned_has_its_gradient(compile):
    signal = leaf(3, 10)
    frames = compile(lambda x: (x * 2).unfold(1, 4, 1))(signal)
    return torch.autograd.grad(frames, signal, torch.randn(frames.shape))


@matches_eager(
    needs=[*between((2, 9), None, "capture.aot.configured"), "differentiate_without_autocast"]
)
def test_a_float32_region_under_autocast_has_float32_gradients(compile):
    def router(x, weight):
        with torch.autocast("cpu", enabled=False):
            return (x @ weight).sin()

    x, weight = leaf(4, 64), leaf(64, 64)
    with torch.autocast("cpu", dtype=torch.bfloat16):
        scores = compile(router)(x, weight)
    return torch.autograd.grad(scores.sum(), (x, weight))


@matches_eager(needs=["capture.partition._overwritten_inputs"])
def test_backward_uses_the_copy_of_a_buffer_that_forward_then_updates(compile):
    def contrast(weight, queue):
        scores = (weight * queue.clone()).sin()
        queue.mul_(2)
        return scores

    weight, queue, step = leaf(3), torch.randn(3), compile(contrast)
    return torch.autograd.grad(sum(step(weight, queue).sum() for _ in range(3)), weight)


@matches_eager(faults=["autograd"])
def test_weight_that_eager_mode_does_not_save_may_be_stepped_before_backward(compile):
    gain, gradients = nn.Parameter(torch.randn(3)), []
    scale = compile(lambda x: (x * (gain + 1)).sin().sum())
    for x in (leaf(3), leaf(3)):
        loss = scale(x)
        with torch.no_grad():
            gain.add_(1)
        gradients += torch.autograd.grad(loss, x)
    return gradients


@matches_eager
def test_gradient_of_a_product_with_an_imaginary_number(compile):
    z = torch.randn(4, dtype=torch.complex64, requires_grad=True)
    return torch.autograd.grad(compile(lambda z: (z * 1j).real.sum())(z), z)


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda x: F.binary_cross_entropy(x + 9, torch.ones_like(x)), "between 0 and 1"),
        (lambda x: x.half().masked_fill(x > 0, -1e9), "overflow"),
        (lambda x: F.linear(x, x.half()), "dtype"),
    ],
)
def test_mistakes_that_tracing_lets_through_still_raise(mistake, message):
    with pytest.raises(RuntimeError, match=message):
        firesteel.compile(mistake, strict=True)(torch.rand(256, 256))


@matches_eager(needs=["start_unwritten"])
def test_a_weight_inside_a_flat_buffer_gets_no_nan_from_an_unused_result(compile):
    weight = torch.nn.Parameter(torch.arange(-2.0, 3.0)[2:])
    _logarithm, shifted = compile(lambda w: (w.log(), w + 1))(weight)
    return torch.autograd.grad(shifted.sum(), weight)
