class Cpu:
    def __init__(self):
        raise OSError("not built")
