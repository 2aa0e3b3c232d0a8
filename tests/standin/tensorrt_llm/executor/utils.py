class RequestError(RuntimeError):
    pass


class EngineUnavailableError(RuntimeError):
    pass
