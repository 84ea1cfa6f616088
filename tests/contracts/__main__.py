"""Rewrites vllm_surface.txt from our source and the installed vLLM."""

import sys

from tests.contracts import scan

uses = scan.scan()
if problems := scan.unresolved(uses):
    sys.exit("\n".join(problems))
scan.LISTED.write_text(scan.as_text(uses))
print(f"{scan.LISTED.name} lists {len(uses)} uses. Review its diff.")
