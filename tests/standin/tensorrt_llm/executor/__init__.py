class EngineDeadError(RuntimeError):
    pass
