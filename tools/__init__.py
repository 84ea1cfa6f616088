"""Build and inspection tools. They run from a checkout and are not part of the wheel."""

# This applies the table of old names, which has rows for this package. It imports no torch.
import vllm_arc  # noqa: F401
