from scripts.protocol import TARGET, typescript


def test_the_pages_types_are_the_kernels():
    assert TARGET.read_text() == typescript(), "Run `make protocol`."
