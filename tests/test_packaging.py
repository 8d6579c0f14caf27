from importlib.metadata import requires


def test_installing_keeps_whatever_torch_is_there():
    assert [each for each in requires("firesteel") if each.startswith("torch")] == [
        "torch",
        "torchao; extra == 'integrations'",
    ]
