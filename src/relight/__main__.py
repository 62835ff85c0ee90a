import sys

from relight.tools.cli import main

sys.exit(main())
