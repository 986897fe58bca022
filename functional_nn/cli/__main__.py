"""``python -m functional_nn.cli`` is the ``fnn`` command."""

from functional_nn.cli import main

raise SystemExit(main())
