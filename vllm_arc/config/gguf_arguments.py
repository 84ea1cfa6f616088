"""Points the engine's options at a model directory where they name a GGUF file."""

from vllm import EngineArgs
from vllm.logger import init_logger

from vllm_arc.gguf import locate

logger = init_logger(f"vllm.{__name__}")


def _directory(
    name: str, revision: str | None, arguments: EngineArgs, tokenizer: bool, drafts: bool = False
) -> str:
    """`tokenizer` and `drafts` say whether the file's tokenizer and its MTP layer will be used."""
    from vllm_arc.gguf import dialects, directory
    from vllm_arc.quantization.gguf_sizes import sizes_of

    file = dialects.read(locate.locate(name, revision, arguments.download_dir, arguments.hf_token))
    if drafts and not file.get("nextn_predict_layers", 0):
        way_out = "Use a file that has one, or name the layer's own file as the draft's model."
        raise file.refusal("it has no MTP layer", way_out)
    if tokenizer and not any(key.startswith("tokenizer.chat_template") for key in file.metadata):
        logger.warning(
            "%s has no chat template. For chat, add --tokenizer with the name of the original "
            "model, or --chat-template.",
            name,
        )
    found = str(directory.directory_of(file, tokenizer))
    sizes_of(file)  # refuses a type that is not served
    logger.info("The config and the tokenizer of %s are in %s", name, found)
    return found


def _check_options(arguments: EngineArgs) -> None:
    if arguments.load_format not in ("auto", "gguf"):
        raise ValueError(f"A GGUF file cannot have --load-format {arguments.load_format}.")
    if arguments.hf_config_path:
        raise ValueError(
            "A GGUF file holds its own config. Use --hf-overrides in place of --hf-config-path."
        )
    # The file says whether it is quantized, and the default loader reads it.
    arguments.load_format = "auto"
    if arguments.quantization == "gguf":
        arguments.quantization = None


def translate(arguments: EngineArgs) -> None:
    """Replaces a GGUF name of the model, the tokenizer or the draft. Clients keep the name."""
    model, needs_tokenizer = str(arguments.model), not arguments.skip_tokenizer_init
    speculation = arguments.speculative_config or {}
    draft = arguments.spec_model or speculation.get("model")
    is_mtp = str(arguments.spec_method or speculation.get("method")).endswith("mtp")
    if not locate.names_gguf(model):
        if arguments.load_format != "dummy":
            locate.refuse_without_tag(model, arguments.revision, arguments.hf_token)
    else:
        _check_options(arguments)
        if arguments.tokenizer == model:
            arguments.tokenizer = None
        own_tokenizer = needs_tokenizer and not arguments.tokenizer
        arguments.model = _directory(
            model, arguments.revision, arguments, own_tokenizer, is_mtp and not draft
        )
        arguments.served_model_name = arguments.served_model_name or model
    if arguments.tokenizer and locate.names_gguf(name := str(arguments.tokenizer)):
        arguments.tokenizer = _directory(name, arguments.tokenizer_revision, arguments, True)
    if draft and locate.names_gguf(draft):
        found = _directory(draft, speculation.get("revision"), arguments, needs_tokenizer, is_mtp)
        if arguments.spec_model:
            arguments.spec_model = found
        else:
            arguments.speculative_config = {**speculation, "model": found}
