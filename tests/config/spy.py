from lightning.pytorch import Callback

given = []


class Spy(Callback):
    def __init__(self, **arguments):
        given.append(arguments)


class Refusing(Callback):
    def __init__(self, address):
        raise ValueError(f"cannot reach {address}")
