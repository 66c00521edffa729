from __future__ import annotations

from jaxsel.cli import main

main()
