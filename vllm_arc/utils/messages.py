"""Shortens another library's error, so that it can stand within a sentence of ours."""


def first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0].rstrip(".") or repr(error)


def loading_cause(error: BaseException) -> str:
    """Returns why vLLM could not load a tensor, without its list of all the model's parameters."""
    return str(error).partition(". The available")[0].partition("\n")[0][:300]
