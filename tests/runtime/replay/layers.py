import firesteel

CLOSE = {"rtol": 1e-4, "atol": 1e-4}


def strictly(function, **options):
    return firesteel.compile(function, strict=True, **options)


def layers(x, w):
    for _ in range(3):
        x = (x @ w / 4).tanh().logcumsumexp(-1)
    return x
