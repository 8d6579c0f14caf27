"""Training of convolution networks from transformers, with random weights."""

from typing import Any

import transformers

from benchmarks.workloads.setup import Setup, Workload, training_step

CLASSES = 1000


def _training(setup: Setup, kind: type, config: Any) -> Workload:
    batch, side = setup.pick(cpu=(8, 96), gpu=(128, 224))
    config.problem_type = "single_label_classification"
    model = setup.build(lambda: kind(config))
    images, labels = setup.randn(batch, 3, side, side), setup.randint(CLASSES, batch)
    compiled = setup.compile(model)
    step = training_step(lambda: compiled(images, labels=labels).loss, list(model.parameters()))
    return Workload(step, f"{batch} images of {side} x {side}")


def resnet18_training(setup: Setup) -> Workload:
    config = transformers.ResNetConfig(
        num_labels=CLASSES, layer_type="basic", depths=[2] * 4, hidden_sizes=[64, 128, 256, 512]
    )
    return _training(setup, transformers.ResNetForImageClassification, config)


def mobilenet_training(setup: Setup) -> Workload:
    """With a smooth activation, since one kink that rounding flips would move all gradients."""
    config = transformers.MobileNetV2Config(
        num_labels=CLASSES, hidden_act="silu", classifier_dropout_prob=0.0
    )
    return _training(setup, transformers.MobileNetV2ForImageClassification, config)
