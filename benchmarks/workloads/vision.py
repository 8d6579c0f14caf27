"""A ResNet from transformers, with random weights."""

from transformers import ResNetConfig, ResNetForImageClassification

from benchmarks.workloads.setup import Setup, Workload, training_step

CLASSES = 1000


def resnet18_training(setup: Setup) -> Workload:
    batch, side = setup.pick(cpu=(8, 96), gpu=(128, 224))
    config = ResNetConfig(
        num_labels=CLASSES, layer_type="basic", depths=[2] * 4, hidden_sizes=[64, 128, 256, 512]
    )
    config.problem_type = "single_label_classification"
    model = setup.build(lambda: ResNetForImageClassification(config))
    images, labels = setup.randn(batch, 3, side, side), setup.randint(CLASSES, batch)
    compiled = setup.compile(model)
    step = training_step(lambda: compiled(images, labels=labels).loss, list(model.parameters()))
    return Workload(step, f"{batch} images of {side} x {side}")
